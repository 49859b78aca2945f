"""Changing variables from the dashboard."""

from playwright.sync_api import expect

from mpiscope.dashboard.process import DashboardProcess


def test_a_cvar_is_written_and_an_event_subscribed_from_the_page(mpi, page, tmp_path, request):
    run = mpi.start("until_told.py", 2, [tmp_path / "stop"])
    dashboard = DashboardProcess(run.path, run.collector.control_address)
    request.addfinalizer(dashboard.close)
    page.goto(f"{dashboard.url}?view=variables")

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
    page.goto("about:blank")
