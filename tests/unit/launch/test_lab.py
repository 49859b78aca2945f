"""`mpiscope lab`. tests/ui/test_quickstart.py has it open JupyterLab."""

import sys
from pathlib import Path

import pytest

LESSONS = Path(__file__).parents[3] / "notebooks"


@pytest.fixture(autouse=True)
def _without_jupyterlab(monkeypatch):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)


def test_lessons_are_copied_but_never_over_a_readers_own(command, tmp_path):
    folder = tmp_path / "mes leçons" / "mpi"
    assert command("lab", folder, "--copy-only")[0] == 0
    shipped = {file.name: file.read_bytes() for file in LESSONS.glob("*.ipynb")}
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == shipped

    edited, deleted, *_ = sorted(folder.iterdir())
    edited.write_bytes(b"mine")
    deleted.unlink()
    _, _, err = command("lab", folder, "--copy-only")
    assert f"Kept your own {edited.name}. " in err
    now = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert now == shipped | {edited.name: b"mine"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "mpiscope[lab]"),
        (["--copy-only", "--port=1"], "leave out --port=1"),
        (["taken", "--copy-only"], "cannot be copied to"),
    ],
    ids=str,
)
def test_a_refusal_names_the_fix_and_changes_nothing(command, tmp_path, words, message):
    (tmp_path / "taken").write_text("mine")
    status, _, err = command("lab", *words)
    assert status == 2
    assert message in err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
