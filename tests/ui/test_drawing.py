"""What Chromium paints and shows: labels on the canvas, tooltips, and text that must fit."""

import contextlib
import re
import runpy
from pathlib import Path

import pytest
from playwright.sync_api import expect

from mpiscope.dashboard.page.report import report_page
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.widgets import palette
from mpiscope.recording.reader import Reader

# Keeps, on each canvas, the texts and the colours of lines that were painted since it was cleared.
NOTE_PAINT = """
const context = CanvasRenderingContext2D.prototype
const {clearRect, fillText, stroke} = context
context.clearRect = function (...box) {
    Object.assign(this.canvas, {texts: [], strokes: new Set()})
    clearRect.apply(this, box)
}
context.fillText = function (text, x, y) {
    const at = this.getTransform().transformPoint({x, y})
    this.canvas.texts?.push({text, x: at.x, y: at.y, color: this.fillStyle})
    fillText.call(this, text, x, y)
}
context.stroke = function (...path) {
    this.canvas.strokes?.add(this.strokeStyle)
    stroke.apply(this, path)
}
"""
# The Timeline's view, from any element of its document.
TIMELINE = "[...Bokeh.index.all_views()].find((view) => view.model.x_range?.min_interval)"
PAINTED = f"async () => {{ await {TIMELINE}.ready; await new Promise(requestAnimationFrame) }}"
PIXEL = f"""(_, [time, row]) => {{
    const {{x_scale, y_scale}} = {TIMELINE}.frame
    return {{x: x_scale.compute(time), y: y_scale.compute(row)}}
}}"""
# Whether the end of an element's text lies within every box that cuts it.
SHOWS_ITS_END = """(element) => {
    const range = document.createRange()
    range.selectNode(element.lastChild)
    const end = range.getBoundingClientRect().right
    for (let box = element; box !== null; box = box.parentElement) {
        if (end > box.getBoundingClientRect().right + 1) return false
    }
    return end < innerWidth
}"""


@pytest.fixture(scope="module")
def run(mpi):
    return mpi.record("exchanges.py", 3, tools=[
        "sync_sends:name=strict", "delay:name=plain:seconds=0:functions=MPI_Send",
        "delay:name=synchronous:seconds=0:functions=MPI_Ssend",
    ])  # fmt: skip


@pytest.fixture(scope="module")
def shared_page(run, new_page):
    with contextlib.closing(DashboardProcess(run.path)) as dashboard, new_page() as page:
        page.add_init_script(NOTE_PAINT)
        page.goto(dashboard.url)
        yield page


@pytest.fixture
def page(shared_page, reset):
    return reset(shared_page)


def figure(scope):
    return scope.locator(".bk-Figure:visible").first


def painted(scope):
    return figure(scope).locator("canvas").first.evaluate("canvas => canvas.texts ?? []")


def lane_labels(scope):
    """From the top. They lie left of the plot, and above the ticks of time."""
    texts = painted(scope)
    ticks = [text for text in texts if re.fullmatch(r"[\d.]+", text["text"])]
    bottom = max((text["y"] for text in ticks), default=0)
    return [text["text"] for text in sorted(ticks, key=lambda t: t["y"]) if text["y"] < bottom - 1]


def type_into(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def point_at(scope, time_ns, row):
    plot = figure(scope)
    plot.hover(position=plot.evaluate(PIXEL, [time_ns / 1e9, row]))


def tooltip(scope, text):
    return scope.locator(".bk-tooltip-content", has_text=text)


def drag(page, scope, pixels):
    figure(scope).hover()
    box = figure(scope).bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()


def show_span(page, start_ns, end_ns):
    page.get_by_role("combobox", name="Show").select_option("A span of time")
    expect(page.get_by_label("To (s)")).to_have_value(re.compile("[1-9]"))
    type_into(page, "From (s)", f"{start_ns} ns")
    type_into(page, "To (s)", f"{end_ns} ns")


def test_lanes_are_labelled_with_the_ranks_that_they_show(new_page, tmp_path, wait_until):
    simulated = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "simulated.py")
    simulated["record"](tmp_path / "run", simulated["Job"](24, 1, 10**9), rounds=1)
    with contextlib.closing(DashboardProcess(tmp_path / "run")) as dashboard, new_page() as page:
        page.add_init_script(NOTE_PAINT)
        page.goto(f"{dashboard.url}?view=timeline")
        expect(page.get_by_text("144 calls.")).to_be_visible()
        for typed, lanes in (("17", range(15, 20)), ("1", range(4)), ("1 to 3", range(6))):
            before = wait_until(lambda: lane_labels(page), what="the lanes")
            type_into(page, "Ranks", typed)
            expect(page.get_by_text(f"{6 * len(lanes)} calls.")).to_be_visible()
            wait_until(lambda old=before: lane_labels(page) != old, what="other labels")
            figure(page).evaluate(PAINTED)
            assert lane_labels(page) == [str(rank) for rank in lanes]


def test_calls_name_all_their_peers_and_arrows_their_message(
    page, run, open_view, time_axis, wait_until
):
    open_view(page, "timeline")
    wait_until(lambda: time_axis(page)[1] > run.calls()["end_ns"].max() / 1e9 - 1e-6)
    wait_until(lambda: lane_labels(page), what="the lanes")
    figure(page).evaluate(PAINTED)
    for function, text, place in (
        ("MPI_Sendrecv", "(to rank 2; from rank 0; tag 5;", "mesh/utils.py"),
        ("MPI_Waitall", "(to ranks 0 and 2; from ranks 0 and 2; tags 1 and 2;", "io/utils.py"),
    ):
        call = run.calls().filter(rank=1, function=function).row(0, named=True)
        point_at(page, (call["start_ns"] + call["end_ns"]) / 2, 1.2)
        expect(tooltip(page, f"{call['method']} {text}")).to_contain_text(f"{place}, line 1")
    message = run.messages().filter(source=2, tag=5).row(0, named=True)
    point_at(page, (3 * message["sent_ns"] + message["received_ns"]) / 4, 1.5)
    expect(tooltip(page, "rank 2 to rank 0 (tag 5, 64 B)")).to_be_visible()


def test_a_span_of_microseconds_inside_a_wait_is_the_same_in_every_view(page, run, open_view):
    call = run.calls().filter(rank=1, function="MPI_Sendrecv").row(0, named=True)
    late = run.calls().filter(rank=0, function="MPI_Sendrecv")["start_ns"].item()
    start_ns = (call["start_ns"] + late) // 2000 * 1000 + 1
    show_span(page, start_ns, start_ns + 7000)
    expect(page.locator("[data-tile='in MPI']")).to_have_text(re.compile("^(7|14) µs"))
    open_view(page, "waits")
    expect(
        page.locator("tr:visible", has_text="mesh/utils.py").filter(has_text="late sender")
    ).to_contain_text("7 µs")
    open_view(page, "timeline")
    page.get_by_role("button", name="Filter to this").click()
    for label, time_ns in (("From (s)", start_ns), ("To (s)", start_ns + 7000)):
        field = page.get_by_label(label)
        expect(field).to_have_value(f"{time_ns / 1e9:.9f}")
        assert field.evaluate("input => input.scrollWidth <= input.clientWidth")


def test_the_timeline_stops_at_the_start_of_the_run(page, open_view, time_axis, wait_until):
    open_view(page, "timeline")
    whole = page.get_by_role("button", name="All", exact=True)
    for move in (lambda: drag(page, page, 200), page.get_by_role("button", name="Earlier").click):
        whole.click()
        expect(whole).to_have_attribute("aria-pressed", "true")
        wait_until(lambda: time_axis(page)[0] == 0, what="the whole run")
        before = time_axis(page)
        move()
        expect(whole).to_have_attribute("aria-pressed", "false")
        assert time_axis(page) == pytest.approx(before)


def test_a_long_name_is_cut_and_its_line_number_is_not(page, open_view):
    for name in ("waits", "call_sites"):
        open_view(page, name)
        place = page.locator(".place:visible", has_text="long_name.py, line 1").first
        assert place.evaluate(SHOWS_ITS_END)
    place.click()
    assert page.locator(".chosen").evaluate(SHOWS_ITS_END)
    page.locator(".chosen").click()
    expect(page.locator(".chosen")).to_have_count(0)


def test_the_path_of_a_send_goes_on_as_the_synchronous_one(page, run, open_view):
    open_view(page, "tool_stack")
    page.get_by_role("combobox", name="Path of").select_option("MPI_Send")
    expect(page.locator(".flow")).to_have_text(["↓"] * 2 + ["↓ as MPI_Ssend"] * 3)
    expect(page.locator(".layer:not(.skipped) b")).to_have_text(
        ["recorder", "strict", "synchronous"]
    )
    seen = run.stacks().filter(rank=0, kind="builtin")
    assert seen["tool", "calls"].rows() == [("strict", 3), ("plain", 0), ("synchronous", 1)]


def test_a_report_scrolls_zooms_resets_and_has_two_themes(
    run, new_page, tmp_path, time_axis, wait_until
):
    file = tmp_path / "report.html"
    file.write_text(report_page(Reader(run.path).snapshot(), None, iter))
    with new_page(1280, offline=True, color_scheme="dark") as page:
        page.add_init_script(NOTE_PAINT)
        page.goto(file.as_uri())
        timeline = page.locator("#timeline")
        expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
        wait_until(lambda: lane_labels(timeline), what="the Timeline")
        assert lane_labels(timeline) == ["0", "1", "2"]
        assert {text["color"] for text in painted(timeline)} == {palette.TEXT_COLORS[True]}
        has_light_arrows = "canvas => [...canvas.strokes].some((c) => c.includes('232, 234, 240'))"
        wait_until(lambda: timeline.locator("canvas").first.evaluate(has_light_arrows))

        whole = time_axis(page)
        figure(timeline).hover()
        top = page.evaluate("scrollY")
        page.mouse.wheel(0, 100)
        page.wait_for_function("top => scrollY > top", arg=top)
        assert time_axis(page) == whole
        figure(timeline).hover()
        page.keyboard.down("Control")
        page.mouse.wheel(0, -100)
        page.keyboard.up("Control")
        wait_until(lambda: time_axis(page) != whole, what="the zoom")
        drag(page, timeline, -600)
        assert time_axis(page)[1] == pytest.approx(whole[1])
        timeline.get_by_title("Reset").click()
        assert time_axis(page) == whole

        page.get_by_role("link", name="Light theme").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 248)")


def test_a_static_view_lets_the_wheel_scroll_its_notebook(run, new_page):
    with new_page(height=400, offline=True) as page:
        page.set_content(run.view("timeline")._repr_html_() + "<p style='height:900px'>")
        figure(page.frame_locator("iframe")).hover()
        top = page.evaluate("scrollY")
        page.mouse.wheel(0, 100)
        page.wait_for_function("top => scrollY > top", arg=top)
        expect(page.frame_locator("iframe").get_by_text("hold Ctrl and scroll")).to_have_count(1)
