"""`mpiscope lab`. tests/ui/test_quickstart.py has it open JupyterLab."""

import subprocess
import sys
from pathlib import Path

import pytest

LESSONS = Path(__file__).parents[2] / "notebooks"
WITHOUT_JUPYTERLAB = """
import sys
sys.modules["jupyterlab"] = None
from mpiscope.cli.main import main
main()
"""


def lab(folder, *words):
    command = [sys.executable, "-c", WITHOUT_JUPYTERLAB, "lab", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_lessons_are_copied_but_never_over_a_readers_own(tmp_path):
    folder = tmp_path / "mes leçons" / "mpi"
    assert lab(tmp_path, folder, "--copy-only").returncode == 0
    shipped = {file.name: file.read_bytes() for file in LESSONS.glob("*.ipynb")}
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == shipped

    edited, deleted, *_ = sorted(folder.iterdir())
    edited.write_bytes(b"mine")
    deleted.unlink()
    again = lab(tmp_path, folder, "--copy-only")
    assert f"Kept your own {edited.name}. " in again.stderr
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
def test_a_refusal_names_the_fix_and_changes_nothing(tmp_path, words, message):
    (tmp_path / "taken").write_text("mine")
    done = lab(tmp_path, *words)
    assert done.returncode == 2
    assert message in done.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
