"""`mpiscope report --html`, opened from disk with no network."""

import subprocess
import sys

from playwright.sync_api import expect


def test_one_file_shows_the_main_views_offline(showcase, browser, tmp_path):
    file = tmp_path / "report.html"
    words = ["report", showcase.path, "--against", showcase.path, "--html", file]
    subprocess.run([sys.executable, "-m", "mpiscope", *words], check=True)
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message))
        page.goto(file.as_uri())

        titles = "Diagnosis|Comparison|Overview|Timeline|Messages|Call sites|Waits|Dropped"
        expect(page.locator("h1")).to_have_text(titles.split("|"))
        expect(page.locator("#messages")).to_contain_text("40 messages")
        expect(page.locator("#messages .bk-Figure")).to_have_count(2)
        expect(page.locator("#timeline .bk-Figure").first).to_be_visible()
        expect(page.locator("#comparison")).to_contain_text("comm.Sendrecv(")
        expect(page.locator("#call_sites")).to_contain_text('<img src=x onerror="window.ran=1">')
        assert page.evaluate("window.ran") is None
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [file.as_uri()]
    assert faults == []
