"""What all lessons have in common."""

import re
from pathlib import Path

import nbformat
import pytest

from mpiscope.dashboard.views import VIEWS

LESSONS = sorted((Path(__file__).parents[3] / "notebooks").glob("*.ipynb"))


@pytest.fixture(params=LESSONS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def test_there_are_eight():
    assert [path.name[:2] for path in LESSONS] == [f"{number:02}" for number in range(1, 9)]


def test_it_is_saved_without_outputs(notebook):
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert {(len(cell.outputs), cell.execution_count) for cell in code} == {(0, None)}


def test_it_asks_for_a_prediction_names_a_view_and_ends_with_an_exercise(notebook):
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert re.search(r"\*\*Predict.*\n## Exercise\n.*\n### Solution\n", text, re.DOTALL)
    bold_names = set(re.findall(r"\*\*([A-Z][a-z]+(?: [a-z]+)?)\*\*", text)) - {"Predict"}
    assert bold_names
    assert bold_names <= {view.title for view in VIEWS.values()}
    assert set(re.findall(r"\]\((.*?)\)", text)) <= {path.name for path in LESSONS}
