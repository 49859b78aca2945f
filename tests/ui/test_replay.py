"""A finished recording in Chromium: on the dashboard, as a static view and as a report."""

import contextlib
import itertools
import shutil
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

import mpiscope
from mpiscope import _log
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.views import VIEWS

HOSTILE = '<img src=x onerror="window.ran=1"> $$x$$ :material/home:'
OWNER = """
import sys
from mpiscope.dashboard.server.process import DashboardProcess
dashboard = DashboardProcess(sys.argv[1])
print(dashboard.url, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def shared_page(showcase, new_page):
    with contextlib.closing(DashboardProcess(showcase.path)) as dashboard, new_page() as page:
        page.goto(dashboard.url)
        yield page


@pytest.fixture
def page(shared_page, reset):
    return reset(shared_page)


def choose(page, option):
    page.get_by_role("combobox", name="Show").select_option(option)


def click_plot(page, across, down):
    box = page.locator(".bk-Figure:visible").first.bounding_box()
    page.mouse.click(box["x"] + box["width"] * across, box["y"] + box["height"] * down)


def check_every_view(page, open_view, background):
    for name in VIEWS:
        open_view(page, name)
        drawn = page.locator("table, canvas, .flame, .empty").locator("visible=true")
        expect(drawn.first).to_be_visible()
        expect(page.get_by_text("Nothing dropped")).to_be_in_viewport()
        assert page.locator(".notice.bad:visible").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    expect(page.locator("body")).to_have_css("background-color", background)


def test_every_view_draws_and_fits_a_narrow_window(page, open_view):
    for view in VIEWS.values():
        expect(page.get_by_role("tab", name=view.title, exact=True)).to_be_in_viewport(ratio=0.99)
    check_every_view(page, open_view, "rgb(244, 245, 248)")


def test_a_choice_is_carried_from_view_to_view_and_text_stays_text(page, open_view):
    expect(page.get_by_role("cell", name=HOSTILE)).to_be_visible()
    page.get_by_role("button", name="rank 1", exact=True).click()
    expect(page.get_by_label("Ranks", exact=True)).to_have_value("1")
    open_view(page, "messages")
    expect(page.get_by_text("20 messages, 20 KiB in all")).to_be_visible()
    click_plot(page, 0.7, 0.25)
    expect(page.get_by_text("Sizes sent by rank 0")).to_be_visible()

    # Rank 0 spends this region in the barrier, and rank 1 outside MPI.
    choose(page, f"Region: {HOSTILE}")
    open_view(page, "timeline")
    expect(page.get_by_text("2 calls.")).to_be_visible()
    click_plot(page, 0.5, 0.3)
    line = page.get_by_role("button", name="Clear showcase.py, line")
    expect(line).to_be_visible()
    expect(page.locator(".bk-tooltip-content", has_text="<script>window.ran=1")).to_be_visible()
    page.get_by_label("Ranks", exact=True).fill("1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Clear rank 1")).to_be_visible()
    open_view(page, "call_sites")
    expect(page.locator("code:visible", has_text="<script>window.ran=1</script>")).to_be_visible()
    expect(page.locator("code:visible", has_text="Sendrecv")).to_have_count(0)
    open_view(page, "waits")
    expect(page.locator("tr:visible:has(.site .pick.on)")).to_contain_text("comm.Barrier()")

    line.click()
    page.get_by_role("button", name="Clear rank 1").click()
    expect(page.locator(".pick.on:visible, .chosen")).to_have_count(0)
    expect(page.get_by_label("Ranks", exact=True)).to_have_value("")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_saving_leads_to_its_line_and_a_flame_graph_zooms(page, open_view):
    choose(page, "Region: ring")
    expect(page.locator(".saving", has_text="Barrier")).to_have_count(0)
    page.locator(".saving", has_text="time.sleep(0.03)").first.get_by_role("button").click()
    chosen = page.locator(".listing tr:has(.pick.on)")
    expect(chosen).to_contain_text("time.sleep(0.03)")
    expect(chosen).to_be_in_viewport()

    open_view(page, "flame")
    graph = page.locator(".flame").first
    box = graph.get_by_role("button", name="time.sleep(0.03)")
    box.click()
    expect(page.get_by_text("Zoomed in at")).to_be_visible()
    assert box.bounding_box()["width"] == pytest.approx(graph.bounding_box()["width"])
    graph.get_by_role("button", name="all \u00b7").click()
    expect(page.get_by_text("Zoomed in at")).to_be_hidden()
    page.get_by_role("button", name="Clear showcase.py, line").click()

    open_view(page, "timeline")
    key = page.locator(".key", has_text="critical path")
    expect(key).to_be_visible()
    page.get_by_role("button", name="Critical path").click()
    expect(key).to_be_hidden()


def test_a_click_beside_the_calls_chooses_the_lane(page, open_view):
    choose(page, f"Region: {HOSTILE}")
    open_view(page, "timeline")
    expect(page.get_by_text("2 calls.")).to_be_visible()
    click_plot(page, 0.5, 0.6)
    expect(page.get_by_role("button", name="Clear rank 1")).to_be_visible()


def test_the_keyboard_reaches_the_controls_and_shows_where_it_is(page, time_axis, wait_until):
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

    # The next Tab goes on from where a click was.
    page.locator(".brand").click()
    tab_to(page.get_by_role("tab", name="Overview"))
    for name in itertools.takewhile("timeline".__ne__, VIEWS):
        press(page.get_by_role("tab", name=VIEWS[name].title), "ArrowRight")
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
        start, end = before = time_axis(page)
        press(tab_to(button(name)))
        wait_until(lambda before=before: time_axis(page) != before, what="the axis to move")
        start += (end - start) * shift
        wanted = [start, start + (end - before[0]) * scale]
        assert time_axis(page) == pytest.approx(wanted)
        expect(button(name)).to_be_focused()


def test_a_wide_dark_page_outlasts_a_failed_refresh_and_says_when_its_server_has_gone(
    showcase, new_page, open_view, tmp_path, wait_until
):
    path = shutil.copytree(showcase.path, tmp_path / "run")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", OWNER, path], **pipes) as owner,
        new_page(1920, 900, color_scheme="dark") as page,
    ):
        url = owner.stdout.readline().strip()
        [server] = psutil.Process(owner.pid).children()
        page.clock.install()
        page.goto(url)
        check_every_view(page, open_view, "rgb(16, 19, 24)")

        failure = page.get_by_text("could not be refreshed")
        path.rename(tmp_path / "away")
        open_view(page, "sessions")
        expect(failure).to_be_visible()
        (tmp_path / "away").rename(path)
        expect(failure).to_be_hidden()
        assert "could not be refreshed" in _log.path().read_text()

        silent = page.get_by_text("does not answer")
        expect(silent).to_be_hidden()
        server.suspend()
        try:
            for _ in range(5):
                page.clock.fast_forward(6000)
            expect(silent).to_be_in_viewport()
        finally:
            server.resume()
        expect(silent).to_be_hidden()

        owner.kill()
        wait_until(lambda: has_ended(server), what="the server's end")
        expect(page.get_by_text("The dashboard has closed")).to_contain_text(str(path))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_says_why_it_could_not_start(tmp_path):
    failed = DashboardProcess(tmp_path)
    with pytest.raises(mpiscope.Error, match=r"(?s)could not start.*recording"):
        _ = failed.url
    failed.close()
    with pytest.raises(mpiscope.Error, match="closed"):
        _ = failed.url


def test_a_static_view_needs_no_network(new_page, showcase):
    with new_page(offline=True) as page:
        page.set_content(showcase.view("timeline", region=HOSTILE)._repr_html_())
        frame = page.frame_locator("iframe")
        expect(frame.get_by_text(f"region {HOSTILE}")).to_be_visible()
        box = frame.locator(".bk-Figure").bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] * 0.3, steps=5)
        tooltip = frame.locator(".bk-tooltip-content", has_text="<script>window.ran=1")
        expect(tooltip).to_be_visible()
        assert [each.evaluate("window.ran") for each in page.frames] == [None] * 2


def test_a_report_is_one_file_that_shows_the_main_views_offline(showcase, new_page, tmp_path):
    file, requests = tmp_path / "report.html", []
    words = ["report", showcase.path, "--against", showcase.path, "--html", file]
    subprocess.run([sys.executable, "-m", "mpiscope", *words], check=True)
    with new_page(1280, offline=True) as page:
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        titles = "Overview|Diagnosis|Comparison|Source|Flame graph|Call sites|Timeline|Waits"
        titles += "|Messages|Dropped"
        expect(page.locator("h1")).to_have_text(titles.split("|"))
        expect(page.locator("#messages")).to_contain_text("40 messages")
        expect(page.locator("#messages .bk-Figure")).to_have_count(2)
        expect(page.locator("#timeline .bk-Figure").first).to_be_visible()
        expect(page.locator("#comparison")).to_contain_text("comm.Sendrecv(")
        page.locator("#overview .saving", has_text="sleep(0.03)").first.get_by_role("link").click()
        expect(page.locator("#source tr:has(:target)")).to_contain_text("time.sleep(0.03)")
        expect(page.locator("#call_sites")).to_contain_text('<img src=x onerror="window.ran=1">')
        assert page.evaluate("window.ran") is None
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [file.as_uri()]
