"""The dashboard of a running program, in Chromium."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.widgets import palette

PLACES = "parts => parts.map((part) => part.getBoundingClientRect()).map(({x, y}) => [x, y])"
WIDTHS_WITH = """(cell, texts) => texts.map((text) => {
    cell.textContent = text
    return cell.getBoundingClientRect().width
})"""
# Swaps the page's next request for a refresh for a message that says nothing.
LOSE_A_REQUEST = """() => new Promise((lost) => {
    const send = WebSocket.prototype.send
    WebSocket.prototype.send = function (text) {
        if (!String(text).includes("data_event")) return send.call(this, text)
        WebSocket.prototype.send = send
        this.send('{"events": []}')
        lost()
    }
})"""
ARROW_COLORS = """() => [...Bokeh.documents[0].all_models]
    .filter((model) => model.type === "Arrow").map((model) => model.line_color.value)"""


@pytest.fixture(scope="module")
def run(mpi, tmp_path_factory):
    stop = tmp_path_factory.mktemp("live") / "stop"
    with mpi.start(
        "until_told.py", 2, [stop], tools=["delay:seconds=0.00001", "sync_sends"]
    ) as run:
        yield run
        stop.touch()


@pytest.fixture(scope="module")
def dashboard(run):
    with contextlib.closing(DashboardProcess(run.path, run.collector.client_address)) as dashboard:
        yield dashboard


@pytest.fixture(scope="module")
def shared_page(dashboard, new_page):
    with new_page() as page:
        page.goto(f"{dashboard.url}?view=tool_stack&theme=light")
        expect(page.locator("[data-action=off]")).to_have_count(2)
        yield page


@pytest.fixture
def page(shared_page, reset):
    return reset(shared_page)


def await_refreshes(page):
    """Returns once the run's clock, in the header, has moved twice."""
    clock = page.locator(".status .muted")
    for _ in range(2):
        expect(clock).not_to_have_text(clock.text_content())


def test_what_the_user_has_done_survives_refreshes(page, open_view, time_axis):
    open_view(page, "timeline")
    expect(page.get_by_text(re.compile(r"\d\d calls[.:]"))).to_be_visible()
    page.locator(".bk-Figure:visible").hover()
    page.mouse.wheel(0, -200)
    expect(page.get_by_role("button", name="Follow")).to_be_visible()
    await_refreshes(page)
    held = time_axis(page)

    open_view(page, "variables")
    search = page.get_by_label("Search names and descriptions")
    search.fill("")
    expect(page.get_by_text("cvars; search for others")).to_be_visible()
    cvars = page.locator(".scroll:visible", has_text="Set on")
    cvars.evaluate("table => table.scrollTop = 300")
    await_refreshes(page)
    assert cvars.evaluate("table => table.scrollTop") == 300
    search.press_sequentially("qqzz ha")
    await_refreshes(page)
    search.press_sequentially("lf ty")
    expect(page.get_by_text("has “qqzz half ty”")).to_be_visible()
    await_refreshes(page)
    expect(search).to_have_value("qqzz half ty")
    expect(search).to_be_focused()

    open_view(page, "overview")
    rank = page.get_by_role("button", name="rank 1", exact=True)
    rank.click()
    expect(page.get_by_text("Call rate of rank 1")).to_be_visible()
    typed = page.get_by_label("Ranks", exact=True)
    typed.press_sequentially(" 0-")
    half = typed.input_value()
    places = page.locator("h2:visible, th:visible").evaluate_all(PLACES)
    await_refreshes(page)
    assert page.locator("h2:visible, th:visible").evaluate_all(PLACES) == places
    time = page.locator("td.number:visible").first
    assert len(set(time.evaluate(WIDTHS_WITH, ["1 s", "8.88 ms", "888 ms", "8,888 s"]))) == 1
    expect(rank).to_have_attribute("aria-pressed", "true")
    expect(typed).to_have_value(half)

    open_view(page, "timeline")
    await_refreshes(page)
    assert time_axis(page) == held
    page.get_by_role("button", name="Filter to this").click()
    expect(page.get_by_label("To (s)")).to_have_value(re.compile("[1-9]"))
    assert float(page.get_by_label("To (s)").input_value()) == pytest.approx(held[1], abs=1e-3)


def test_a_tool_is_switched_and_moved_while_the_program_runs(page, run, open_view):
    def delay(column):
        run.collector.sync()
        return run.recording.stacks().filter(tool="delay")[column].to_list()

    def press(button, change):
        page.get_by_role("button", name=button).first.click()
        expect(page.get_by_role("cell", name=change).first).to_be_visible()
        # While only one rank has reported the change, there are two stacks.
        expect(page.locator(".stack")).to_have_count(1)

    open_view(page, "tool_stack")
    press("Switch off", "switched off")
    assert delay("enabled") == [False, False]
    expect(page.get_by_role("button", name="Switch on")).to_be_visible()
    press("Move down", "moved to 2")
    assert delay("position") == [2, 2]


def test_a_cvar_is_written_and_an_event_subscribed_from_the_page(page, run, open_view):
    open_view(page, "variables")
    page.get_by_label("Search names").fill("mpiscope_min_call")
    page.locator("[data-name=mpiscope_min_call_ns]").click()
    value = page.get_by_role("textbox", name="New value")
    write = page.get_by_role("button", name="Write")
    value.fill("<b>long</b>")
    write.click()
    expect(page.get_by_text("takes an integer, not '<b>long</b>'")).to_be_visible()

    value.fill("250")
    page.get_by_label("Ranks, such as").fill("1")
    write.click()
    expect(page.get_by_text("Written, and read back.")).to_be_visible()
    expect(page.get_by_text("2 values")).to_be_visible()
    assert run.recording.cvars().filter(name="mpiscope_min_call_ns")["value"].to_list() == [
        "0",
        "250",
    ]

    page.locator("[data-name=mpiscope_collective_entered]").click()
    expect(page.get_by_text('Last: {"ordinal"')).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 900


def test_refreshes_outlast_a_lost_request_and_a_change_of_theme(page, open_view):
    open_view(page, "timeline")
    await_refreshes(page)
    page.evaluate(LOSE_A_REQUEST)
    await_refreshes(page)
    for dark in (True, False):
        before = page.evaluate(ARROW_COLORS)
        page.get_by_role("button", name="Toggle theme").click()
        page.wait_for_function(f"before => ({ARROW_COLORS})()[0] != before[0]", arg=before)
        assert page.evaluate(ARROW_COLORS) == [palette.TEXT_COLORS[dark]]
    await_refreshes(page)


def test_a_page_whose_server_is_killed_is_no_longer_live(page, dashboard, run, request):
    expect(page.locator(".state:visible")).to_have_text("● Live")
    dashboard._process.kill()
    expect(page.get_by_role("alert")).to_contain_text(f"mpiscope view {run.path}")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.locator(".state:visible")).to_have_text("Disconnected")
    expect(page.get_by_role("tab", name="Timeline")).to_be_disabled()
    # The browser may have been sending just then.
    faults = request.getfixturevalue("_faults")
    faults[:] = [fault for fault in faults if "WebSocket" not in fault]
