"""Retake the screenshots in this folder from a real run: `make assets`."""

import importlib.resources
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

import mpiscope

HERE = Path(__file__).parent
SOLVER = importlib.resources.files("mpiscope.cli").joinpath("heat.py").read_text("utf-8")
SETTLE_MS = 2500


def shoot(page: Page, tab: str, file: str, button: str | None = None) -> None:
    page.get_by_role("tab", name=tab).click()
    if button is not None:
        page.get_by_role("button", name=button, exact=True).click()
    page.mouse.move(0, 0)
    page.wait_for_timeout(SETTLE_MS)
    expect(page.locator(".notice.bad:visible")).to_have_count(0)
    page.screenshot(path=HERE / file)
    print(file)


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("The screenshots need chromium on PATH.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        mpiscope.start(4, output=scratch, tools=["delay:ranks=2:seconds=0.0005"]) as scope,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1100, "height": 740}, device_scale_factor=1.5)
        page.goto(scope.url)
        page.set_default_timeout(120_000)
        page.locator(".badge").wait_for()
        scope.client[:].execute(SOLVER).get()
        scope.client[:].execute("plate.solve(seconds=600)")
        page.wait_for_timeout(12_000)

        shoot(page, "Timeline", "dashboard.png", "100 ms")
        shoot(page, "Overview", "overview.png")
        page.get_by_role("button", name="Toggle theme").click()
        shoot(page, "Call sites", "call-sites.png")
        shoot(page, "Tool stack", "tool-stack.png")


if __name__ == "__main__":
    main()
