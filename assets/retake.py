"""Retake the pictures in this folder from a real run: `make assets`."""

import io
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

import mpiscope

HERE = Path(__file__).parent
WINDOW = {"width": 1120, "height": 770}
FRAME_MS = 280
# This machine's name, or a path.
PRIVATE = re.compile(rf"\b{re.escape(socket.gethostname())}\b|(^|[\s\"'(])/\w+/")
IN_SIGHT = """parts => parts.filter((part) => {
    const {top, height} = part.getBoundingClientRect()
    return height > 0 && top < innerHeight
}).map((part) => part.textContent)"""


class Screenshots:
    """Steps through a page, and saves it as pictures and as frames of one animation."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._frames: list[Image.Image] = []
        self._durations_ms: list[int] = []

    def open(self, tab: str, shows: str) -> None:
        self._page.get_by_role("tab", name=tab).click()
        self.wait_for(shows)

    def press(self, button: str, shows: str) -> None:
        self._page.get_by_role("button", name=button).first.click()
        self.wait_for(shows)

    def wait_for(self, text: str) -> None:
        self._page.mouse.move(0, 0)
        self._page.get_by_text(text).locator("visible=true").first.wait_for()
        # A tab's ripple fades, and a plot that was hidden is laid out.
        self._page.wait_for_timeout(1200)

    def save_picture(self, file: str) -> None:
        self._take().save(HERE / file, optimize=True)

    def add_frames(self, frames: int, hold_ms: int = 0) -> None:
        """A frame for each refresh, so a slow machine gives a time lapse and not a stutter."""
        clock = self._page.locator(".status .muted")
        for _ in range(frames):
            expect(clock).not_to_have_text(clock.text_content() or "")
            self._frames.append(self._take())
            self._durations_ms.append(FRAME_MS)
        self._durations_ms[-1] += hold_ms

    def save_animation(self, file: str) -> None:
        first, *rest = self._frames
        # Every frame is whole, since lossy differences leave traces of the frames before.
        first.save(
            HERE / file, save_all=True, append_images=rest, duration=self._durations_ms, loop=0,
            quality=76, method=4, kmax=1,
        )  # fmt: skip

    def _take(self) -> Image.Image:
        expect(self._page.get_by_text("could not be refreshed")).to_have_count(0)
        if private := self._page.get_by_text(PRIVATE).evaluate_all(IN_SIGHT):
            sys.exit(f"A picture would show this machine's name or a path: {private[0]}")
        return Image.open(io.BytesIO(self._page.screenshot())).convert("RGB")


def tour(page: Page, stop_file: Path) -> None:
    shots = Screenshots(page)
    shots.wait_for("Waitall")
    page.get_by_role("combobox", name="Show").select_option("Last 10 s")
    page.wait_for_timeout(10_000)
    shots.open("Timeline", "Each lane is a rank")
    shots.press("1 s", "An arrow is")
    shots.add_frames(12)
    page.get_by_role("combobox", name="Show").select_option("Whole run")
    shots.open("Overview", "Sharing out")
    shots.save_picture("overview.png")
    shots.add_frames(4, hold_ms=1500)
    shots.open("Source", "Costliest lines")
    shots.save_picture("source.png")
    shots.add_frames(2, hold_ms=1500)
    shots.open("Flame graph", "Rank 2 against")
    shots.save_picture("flame.png")
    shots.add_frames(2, hold_ms=1200)
    page.get_by_role("combobox", name="Show").select_option("Last 10 s")
    shots.open("Waits", "Chief cause")
    shots.add_frames(2, hold_ms=1200)
    shots.press("rank 2", "waits of and for rank 2")
    shots.add_frames(1, hold_ms=800)
    shots.open("Timeline", "Each lane is a rank")
    shots.press("1 s", "An arrow is")
    shots.save_picture("timeline.png")
    shots.add_frames(6)
    shots.press("Clear rank 2", "An arrow is")

    page.get_by_role("button", name="Toggle theme").click()
    shots.open("Call sites", "Least to most")
    shots.save_picture("call-sites.png")
    shots.open("Tool stack", "differs from the first stack")
    shots.save_picture("tool-stack.png")
    page.get_by_role("button", name="Toggle theme").click()

    shots.open("Timeline", "An arrow is")
    stop_file.touch()
    shots.add_frames(3)
    shots.wait_for("Deadlock.")
    shots.open("Diagnosis", "Arrows lead")
    shots.save_picture("diagnosis.png")
    shots.add_frames(1, hold_ms=3500)
    shots.save_animation("demo.webp")


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("The pictures need chromium on PATH.")
    expect.set_options(timeout=120_000)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        stop_file = Path(scratch, "stop")
        os.environ["STOP_FILE"] = str(stop_file)
        browser = playwright.chromium.launch(executable_path=chromium)
        with mpiscope.start(4, output=Path(scratch, "run")) as scope:
            scope.add_tool("delay", options={"seconds": 0.004}, ranks=[1])
            page = browser.new_page(viewport=WINDOW, device_scale_factor=1.5)
            page.set_default_timeout(120_000)
            page.goto(scope.url)
            scope.client[:].execute((HERE / "subject.py").read_text("utf-8"), block=False)
            tour(page, stop_file)
    for file in sorted([*HERE.glob("*.png"), *HERE.glob("*.webp")]):
        print(f"{file.name}: {file.stat().st_size / 1000:,.0f} kB")


if __name__ == "__main__":
    main()
