"""Runs a lesson from top to bottom in a real kernel, as Run All does."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import mpiscope

LESSONS = Path(__file__).parents[2] / "notebooks"


def _plain(output):
    return output["text"] if "text" in output else f"\n{output['data'].get('text/plain', '')}\n"


class Lesson:
    """What a run left: its cells' outputs by their ids, and its recordings, the oldest first."""

    def __init__(self, notebook, folder):
        self.outputs = {cell.id: cell.outputs for cell in notebook.cells if "outputs" in cell}
        self.recordings = [mpiscope.open(path) for path in sorted(folder.glob("mpiscope-*"))]

    def text(self, cell):
        """What it printed or returned, without blank lines, progress bars or engines' numbers."""
        text = "".join(_plain(each) for each in self.outputs[cell] if each.get("name") != "stderr")
        lines = re.split(r"[\r\n]|\[stdout:\d+\] ", text)
        return "".join(f"{line}\n" for line in lines if line.strip() and "%px:" not in line)

    def findings(self):
        """By cell: the titles of what mpiscope has said under it."""
        said = {cell: "".join(map(_plain, outputs)) for cell, outputs in self.outputs.items()}
        titles = {cell: re.findall(r"mpiscope: ([\w ]+)\. ", text) for cell, text in said.items()}
        return {cell: each for cell, each in titles.items() if each}

    def cells_that_warn(self):
        return {
            cell
            for cell, outputs in self.outputs.items()
            if any("Warning: " in _plain(each) for each in outputs)
        }


@pytest.fixture
def run_all(mpi, tmp_path):
    def run(number, dashboard=False):
        [path] = LESSONS.glob(f"{number:02}-*.ipynb")
        notebook = nbformat.read(path, as_version=4)
        # A scope that is shown as text starts no dashboard, which takes seconds to load.
        options = [] if dashboard else ["--DisplayFormatter.active_types=text/plain"]
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=180, extra_arguments=options)
        return Lesson(notebook, tmp_path)

    return run
