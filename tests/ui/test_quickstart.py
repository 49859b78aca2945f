"""The first lesson, in the JupyterLab of `mpiscope lab`, as a reader would run it."""

import json
import re
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

LESSON = Path(__file__).parents[2] / "notebooks" / "01-quickstart.ipynb"
CELLS = json.loads(LESSON.read_text(encoding="utf-8"))["cells"]


@pytest.fixture
def lesson_url(mpi, tmp_path, jupyter_lab):
    """Of a copy whose ring goes on until there is a file `enough`, however slow the browser is."""
    rounds = "for _ in range(40):"
    until_told = "import os\\n    while not comm.bcast(os.path.exists('enough')):"
    text = LESSON.read_text(encoding="utf-8")
    assert text.count(rounds) == 1
    (tmp_path / LESSON.name).write_text(text.replace(rounds, until_told), encoding="utf-8")
    with jupyter_lab(tmp_path, command=(sys.executable, "-m", "mpiscope", "lab", ".")) as lab:
        yield lab.url(LESSON.name)


@pytest.mark.timeout(480)
def test_numbers_rise_while_a_cell_blocks(lesson_url, page, tmp_path):
    page.set_viewport_size({"width": 1400, "height": 1000})
    page.goto(lesson_url)
    expect(page.get_by_text("| Idle")).to_be_visible()

    def cell(name):
        return page.locator(".jp-Cell").nth([cell["id"] for cell in CELLS].index(name))

    def start(name):
        cell(name).locator(".cm-content").click()
        page.keyboard.press("Control+Enter")

    def finish(name):
        prompt = cell(name).locator(".jp-InputPrompt")
        expect(prompt).to_have_text(re.compile(r"\[\d+\]"), timeout=180_000)
        expect(cell(name).get_by_text("Traceback")).to_have_count(0)

    names = [cell["id"] for cell in CELLS if cell["cell_type"] == "code"]
    for name in names[: names.index("ring")]:
        start(name)
        finish(name)
    dashboard = cell("start").frame_locator("iframe")
    cell("start").locator("iframe").scroll_into_view_if_needed()
    calls = dashboard.locator('[data-tile="MPI calls"]')
    expect(calls).to_be_visible()

    start("ring")
    cell("start").locator("iframe").scroll_into_view_if_needed()
    expect(dashboard.get_by_role("cell", name="ring running")).to_be_visible()
    counts = []
    for _ in range(3):
        expect(calls).not_to_have_text(calls.text_content())
        counts.append(int(calls.text_content().replace(",", "")))
    expect(cell("ring").locator(".jp-InputPrompt")).to_contain_text("*")
    assert counts[0] < counts[1] < counts[2]
    (tmp_path / "enough").touch()
    finish("ring")

    for name in names[names.index("ring") + 1 : names.index("static-view") + 1]:
        start(name)
        finish(name)
    still = cell("static-view").frame_locator("iframe")
    expect(still.get_by_text("9,000 messages")).to_be_visible()
    expect(still.locator(".bk-Figure")).to_have_count(2)
    start("close")
    finish("close")
    expect(dashboard.get_by_text("does not answer")).to_be_attached()
