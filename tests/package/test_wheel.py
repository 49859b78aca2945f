"""The wheel that `make wheel` built: what it holds, and that it works by itself."""

import zipfile
from pathlib import Path, PurePath

import pytest

ROOT = Path(__file__).parents[2]


def in_checkout(folder, pattern):
    return {path.name for path in (ROOT / folder).glob(pattern) if path.is_file()}


def test_it_holds_what_users_need_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = [PurePath(name) for name in archive.namelist() if ".dist-info/" not in name]

    def inside(folder):
        return {file.name for file in files if file.parent == PurePath("mpiscope", folder)}

    assert {file.parts[0] for file in files} == {"mpiscope"}
    assert "py.typed" in inside(".")
    assert inside("lessons") == in_checkout("notebooks", "*.ipynb")
    assert inside("probe/include") == {
        "mpiscope_keys.h",
        *in_checkout("mpiscope/probe/include", "*"),
    }
    assert inside("dashboard/static") == in_checkout("mpiscope/dashboard/static", "*")
    probe = [file for file in files if file.is_relative_to("mpiscope/probe")]
    assert {file.parent.name for file in probe} == {"probe", "include"}
    assert {PurePath(name).suffix for name in inside("probe")} == {".py", ".so", ".json"}
    assert not [file for file in files if file.suffix == ".pyc"]


@pytest.mark.timeout(480)
def test_demo_and_lab_work_from_a_clean_install(wheel, laptop):
    laptop.install(f"{wheel}[openmpi,lab]")
    laptop.check()
