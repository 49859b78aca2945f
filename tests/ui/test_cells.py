"""The outputs of cells, in a page that tells its theme as JupyterLab does, and saved figures."""

from xml.etree import ElementTree

import polars as pl
import pytest
from PIL import Image
from playwright.sync_api import expect

import mpiscope

NOTEBOOK = '<body data-jp-theme-light="false"></body>'
OUTPUT = "html => { document.body.innerHTML = html; return document.body.innerText }"
TO_LIGHT = "document.body.dataset.jpThemeLight = true"
DARK, LIGHT = "rgb(16, 19, 24)", "rgb(244, 245, 248)"


@pytest.fixture
def show(new_page, tmp_path):
    """`show(value)` gives a page with that output, its frame, and the words that it began with."""
    file = tmp_path / "notebook.html"
    file.write_text(NOTEBOOK)
    with new_page(1100, 900, color_scheme="light", device_scale_factor=2) as page:

        def with_output(value):
            page.goto(file.as_uri())
            return page, page.frame_locator("iframe"), page.evaluate(OUTPUT, value._repr_html_())

        yield with_output


def save(page, frame, kind):
    with page.expect_download() as download:
        frame.get_by_role("button", name=f"Save as {kind}").first.click()
    return download.value


def texts(download):
    """The words of a saved SVG, which must be well-formed."""
    return [each.text for each in ElementTree.parse(download.path()).iterfind(".//{*}text")]


def test_a_live_view_stands_alone_follows_the_theme_and_is_saved_after_close(showcase, show):
    with mpiscope.open(showcase.path) as run:
        page, frame, at_first = show(run.view("messages", live=True, ranks=1, region="ring"))
        server = run._dashboard._process
        assert at_first.startswith("Loading the Messages view…")
        expect(frame.get_by_text("20 messages, 20 KiB in all")).to_be_visible()
        expect(page.get_by_role("status")).to_have_count(0)
        expect(frame.get_by_role("tab")).to_have_count(0)
        expect(frame.locator("body")).to_have_css("background-color", DARK)
        page.evaluate(TO_LIGHT)
        expect(frame.locator("body")).to_have_css("background-color", LIGHT)

        frame.get_by_role("button", name="Nothing dropped").click()
        frame.get_by_role("button", name="Back to Messages").click()
        expect(frame.get_by_text("20 messages, 20 KiB in all")).to_be_visible()
        page.frames[1].wait_for_function("Math.abs(innerHeight - document.body.offsetHeight) < 2")
    assert server.returncode is not None
    assert run.comm_matrix()["messages"].to_list() == [20, 20]

    expect(frame.get_by_text("The dashboard has closed")).to_be_visible()
    svg = save(page, frame, "SVG")
    assert svg.suggested_filename == "rank-to-rank.svg"
    assert {"Rank to rank", "sender", "20 KiB", "Region ring, rank 1 chosen."} <= set(texts(svg))


def test_a_static_view_follows_the_theme_and_is_saved_with_text_as_text(showcase, show):
    region = next(name for name in showcase.regions()["name"] if "<img" in name)
    page, frame, at_first = show(showcase.view("timeline", region=region))
    assert at_first.startswith("Loading Timeline")
    expect(frame.locator("body")).to_have_css("background-color", DARK)
    page.evaluate(TO_LIGHT)
    expect(frame.locator("body")).to_have_css("background-color", LIGHT)
    expect(frame.locator(".bk-Figure")).to_be_visible()
    expect(page.get_by_text("Loading Timeline")).to_be_hidden()

    assert {"Calls", "collective", f"Region {region}."} <= set(texts(save(page, frame, "SVG")))
    with Image.open(save(page, frame, "PNG").path()) as png:
        assert png.width == 3 * frame.locator(".picture").bounding_box()["width"]
        colors = png.convert("RGB").getcolors(2**24)
    # A collective is green, and the barrier in which rank 0 waits is far larger than its key.
    assert sum(count for count, (r, g, b) in colors if g > max(r + 60, b + 20)) > 20_000


@pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")
def test_a_scaling_study_is_a_plain_table_that_shows_its_figures(mpi, showcase, show):
    study = mpiscope.scaling([showcase, mpi.record("showcase.py", ranks=1)])
    assert type(study) is pl.DataFrame
    page, frame, _ = show(study)
    expect(frame.get_by_text("Strong scaling from 1 to 2 ranks")).to_be_visible()
    expect(frame.locator(".bk-Figure")).to_have_count(2)
    assert {"Speedup", "Measured", "Ideal"} <= set(texts(save(page, frame, "SVG")))

    assert "iframe" not in study.head(1)._repr_html_()
    study.drop_in_place("path")
    assert study._repr_html_() == study.clone()._repr_html_()
