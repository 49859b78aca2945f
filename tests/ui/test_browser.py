"""The dashboard in Chromium. The `page` fixture fails on any console error or foreign request."""

import re

import pytest
from playwright.sync_api import expect

from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets import palette
from mpiscope.recording.writer import Writer

# Bokeh's own index of what it has drawn.
TIME_AXIS = """() => {
    const plot = [...Bokeh.documents[0].all_models].find((m) => m.x_range?.min_interval)
    return [plot.x_range.start, plot.x_range.end]
}"""
HOSTILE = '<img src=x onerror="window.ran=1"> $$x$$ :material/home:'
PLACES = "parts => parts.map((part) => part.getBoundingClientRect()).map(({x, y}) => [x, y])"


def open_view(page, title):
    page.get_by_role("tab", name=title).click()
    view = next(view for view in VIEWS.values() if view.title == title)
    expect(page.get_by_text(view.help_text)).to_be_visible()


def choose(page, option):
    page.get_by_role("combobox", name="Show").select_option(option)


def click_plot(page, across, down):
    box = page.locator(".bk-Figure:visible").first.bounding_box()
    page.mouse.click(box["x"] + box["width"] * across, box["y"] + box["height"] * down)


def await_refreshes(page):
    """Return once the run's clock, in the header, has moved twice."""
    clock = page.locator(".status .muted")
    for _ in range(2):
        expect(clock).not_to_have_text(clock.text_content())


@pytest.fixture(scope="module")
def live(mpi, tmp_path_factory):
    stop = tmp_path_factory.mktemp("live") / "stop"
    tools = ["delay:seconds=0.00001", "sync_sends"]
    with mpi.start("until_told.py", 2, [stop], tools=tools) as run:
        dashboard = DashboardProcess(run.path, run.collector.control_address)
        yield run, dashboard.url
        dashboard.close()
        stop.touch()


@pytest.mark.parametrize(("width", "theme"), [(900, "light"), (1920, "dark")])
def test_every_view_draws_and_fits(page, showcase_url, width, theme):
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=theme)
    page.goto(showcase_url)
    for view in VIEWS.values():
        open_view(page, view.title)
        expect(page.locator("table:visible, canvas:visible, .empty:visible").first).to_be_visible()
        expect(page.get_by_text("Nothing dropped")).to_be_in_viewport()
        expect(page.locator(".notice.bad:visible")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    background = "rgb(16, 19, 24)" if theme == "dark" else "rgb(244, 245, 248)"
    expect(page.locator("body")).to_have_css("background-color", background)


def test_a_still_needs_no_network(page, showcase):
    page.context.set_offline(True)
    page.set_content(showcase.view("timeline", region=HOSTILE)._repr_html_())
    still = page.frame_locator("iframe")
    expect(still.get_by_text(f"region {HOSTILE}")).to_be_visible()
    box = still.locator(".bk-Figure").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] * 0.3, steps=5)
    expect(still.locator(".bk-tooltip-content", has_text="<script>window.ran=1")).to_be_visible()
    assert [frame.evaluate("window.ran") for frame in page.frames] == [None] * 2


def test_a_choice_is_carried_from_view_to_view_and_text_stays_text(page, showcase_url):
    page.goto(showcase_url)
    expect(page.get_by_role("cell", name=HOSTILE)).to_be_visible()
    page.get_by_role("button", name="rank 1", exact=True).click()
    expect(page.get_by_label("Ranks", exact=True)).to_have_value("1")
    open_view(page, "Messages")
    expect(page.get_by_text("20 messages, 20 KiB in all")).to_be_visible()
    click_plot(page, 0.7, 0.25)
    expect(page.get_by_text("Sizes sent by rank 0")).to_be_visible()

    # Rank 0 spends this region in the barrier, and rank 1 outside MPI.
    choose(page, f"Region: {HOSTILE}")
    open_view(page, "Timeline")
    expect(page.get_by_text("2 calls.")).to_be_visible()
    click_plot(page, 0.5, 0.6)
    expect(page.get_by_role("button", name="Clear rank 1")).to_be_visible()
    # A second click that follows at once would be a double one.
    page.wait_for_timeout(400)
    click_plot(page, 0.5, 0.3)
    line = page.get_by_role("button", name="Clear showcase.py, line")
    expect(line).to_be_visible()
    expect(page.locator(".bk-tooltip-content", has_text="<script>window.ran=1")).to_be_visible()
    open_view(page, "Call sites")
    expect(page.locator("code:visible", has_text="<script>window.ran=1</script>")).to_be_visible()
    expect(page.locator("code:visible", has_text="Sendrecv")).to_have_count(0)
    open_view(page, "Waits")
    expect(page.locator("tr:visible:has(.site .pick.on)")).to_contain_text("comm.Barrier()")

    line.click()
    page.get_by_role("button", name="Clear rank 1").click()
    expect(page.locator(".pick.on:visible, .chosen")).to_have_count(0)
    expect(page.get_by_label("Ranks", exact=True)).to_have_value("")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_keyboard_reaches_the_controls_and_shows_where_it_is(page, showcase_url):
    def tab_to(control):
        for _ in range(30):
            page.keyboard.press("Tab")
            if control.evaluate("control => control.matches(':focus')"):
                break
        expect(control).to_be_focused()
        return control

    def press(control, key="Enter"):
        expect(control).to_have_css("outline-style", "solid")
        page.keyboard.press(key)

    def button(name):
        return page.get_by_role("button", name=name, exact=True)

    page.goto(showcase_url)
    expect(button("rank 1")).to_be_visible()
    press(tab_to(page.get_by_role("tab", name="Overview")), "ArrowRight")
    press(page.get_by_role("tab", name="Timeline"))
    expect(button("All")).to_have_attribute("aria-pressed", "true")

    press(tab_to(page.get_by_role("combobox", name="Show")), "End")
    expect(page.get_by_text("2 calls.")).to_be_visible()
    tab_to(page.get_by_label("Ranks", exact=True))
    page.keyboard.type("7\n")
    expect(page.get_by_text("The run has no rank 7. It has ranks 0 and 1.")).to_be_visible()
    page.keyboard.press("Backspace")
    page.keyboard.type("0\n")
    expect(button("Clear rank 0")).to_be_visible()

    for name, shift, scale in (("Zoom in", 3 / 8, 1 / 4), ("Later", 1 / 2, 1)):
        start, end = before = page.evaluate(TIME_AXIS)
        press(tab_to(button(name)))
        page.wait_for_function(f"before => ({TIME_AXIS})()[0] != before[0]", arg=before)
        start += (end - start) * shift
        wanted = [start, start + (end - before[0]) * scale]
        assert page.evaluate(TIME_AXIS) == pytest.approx(wanted)
        expect(button(name)).to_be_focused()


def test_what_the_reader_has_done_survives_refreshes(page, live):
    page.goto(live[1] + "?view=timeline")
    expect(page.get_by_text(re.compile(r"\d\d calls"))).to_be_visible()
    page.locator(".bk-Figure:visible").hover()
    page.mouse.wheel(0, -200)
    expect(page.get_by_role("button", name="Follow")).to_be_visible()
    await_refreshes(page)
    held = page.evaluate(TIME_AXIS)

    open_view(page, "Variables")
    cvars = page.locator(".scroll:visible", has_text="Set on")
    cvars.evaluate("table => table.scrollTop = 300")
    await_refreshes(page)
    assert cvars.evaluate("table => table.scrollTop") == 300
    search = page.get_by_label("Search names and descriptions")
    search.press_sequentially("qqzz half ty", delay=60)
    expect(page.get_by_text("has “qqzz half ty”")).to_be_visible()
    await_refreshes(page)
    expect(search).to_have_value("qqzz half ty")
    expect(search).to_be_focused()

    open_view(page, "Overview")
    rank = page.get_by_role("button", name="rank 1", exact=True)
    rank.click()
    expect(page.get_by_text("Call rate of rank 1")).to_be_visible()
    typed = page.get_by_label("Ranks", exact=True)
    typed.press_sequentially(" 0-")
    half = typed.input_value()
    places = page.locator("h2:visible, th:visible").evaluate_all(PLACES)
    await_refreshes(page)
    assert page.locator("h2:visible, th:visible").evaluate_all(PLACES) == places
    expect(rank).to_have_attribute("aria-pressed", "true")
    expect(typed).to_have_value(half)

    open_view(page, "Timeline")
    await_refreshes(page)
    assert page.evaluate(TIME_AXIS) == held
    page.get_by_role("button", name="Filter to this").click()
    expect(page.get_by_label("To (s)")).to_have_value(re.compile("[1-9]"))
    assert float(page.get_by_label("To (s)").input_value()) == pytest.approx(held[1], abs=1e-3)


def test_a_tool_is_switched_and_moved_while_the_program_runs(page, live, wait_until):
    run, url = live
    page.goto(url + "?view=tool_stack")
    page.get_by_role("button", name="Switch off").first.click()
    expect(page.get_by_role("button", name="Switch on")).to_be_visible()
    wait_until(lambda: not run.recording.stacks().filter(tool="delay")["enabled"].any())
    page.get_by_role("button", name="Move down").first.click()
    wait_until(lambda: run.recording.stacks().filter(tool="delay")["position"].to_list() == [2, 2])
    expect(page.get_by_text("moved to 2").first).to_be_visible()


def test_a_cvar_is_written_and_an_event_subscribed_from_the_page(page, live):
    run, url = live
    page.goto(url + "?view=variables")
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


def test_the_page_recovers_from_a_failed_refresh(page, tmp_path):
    path = tmp_path / "run"
    path.mkdir()
    writer = Writer(path, {}, 2**20)
    writer.commit(0)
    dashboard = DashboardProcess(path)
    try:
        page.goto(dashboard.url)
        expect(page.get_by_text("Nothing dropped")).to_be_visible()
        path.rename(tmp_path / "away")
        expect(page.get_by_text("could not be refreshed")).to_be_visible()
        (tmp_path / "away").rename(path)
        expect(page.get_by_text("could not be refreshed")).to_be_hidden()
    finally:
        page.goto("about:blank")
        dashboard.close()
        writer.close(0)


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


def test_refreshes_outlast_a_lost_request_and_a_change_of_theme(page, live, wait_until):
    page.goto(live[1] + "?view=timeline&theme=light")
    await_refreshes(page)
    page.evaluate(LOSE_A_REQUEST)
    await_refreshes(page)
    for dark in (True, False):
        page.get_by_role("button", name="Toggle theme").click()
        wait_until(lambda dark=dark: page.evaluate(ARROW_COLORS) == [palette.TEXT_COLORS[dark]])
    await_refreshes(page)
