"""A real recording, and a browser that notes every error and every request to another host.

Loading a dashboard costs a browser seconds, so the tests of a module share their pages.
"""

import runpy
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from mpiscope.dashboard.views import VIEWS

_TIMEOUT_MS = 90_000

draw = runpy.run_path(Path(__file__).parents[1] / "unit" / "dashboard" / "conftest.py")["draw"]


@pytest.fixture(scope="session")
def showcase(mpi):
    return mpi.record("showcase.py", ranks=2)


# Playwright runs an event loop on this thread, which must be gone before other tests start theirs.
@pytest.fixture(scope="module")
def browser(chromium):
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def _faults():
    return []


@pytest.fixture(autouse=True)
def _fail_on_faults(_faults):
    yield
    seen, _faults[:] = list(_faults), []
    assert seen == []


@pytest.fixture(scope="module")
def new_page(browser, _faults):
    """`with new_page(width, **options) as page`: its errors and foreign requests fail the test."""

    def note_foreign(request):
        address = urlsplit(request.url)
        local = address.hostname in ("127.0.0.1", "127.0.0.2")
        if not local and address.scheme not in ("data", "blob", "about", "file"):
            _faults.append(f"request to {request.url}")

    def note_error(message):
        if message.type == "error":
            _faults.append(f"console: {message.text} ({message.location['url']})")

    def open_page(width=900, height=800, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(_TIMEOUT_MS)
        page.context.on("request", note_foreign)
        page.on("websocket", note_foreign)
        page.on("console", note_error)
        page.on("pageerror", lambda error: _faults.append(f"uncaught: {error}"))
        return page

    return open_page


@pytest.fixture(scope="session")
def open_view():
    """`open_view(page, name)` clicks the view's tab, and waits until the server has opened it."""

    def click_tab(page, name):
        page.get_by_role("tab", name=VIEWS[name].title).click()
        expect(page.get_by_text(VIEWS[name].help_text)).to_be_visible()

    return click_tab


@pytest.fixture(scope="session")
def reset(open_view):
    """`reset(page)` clears what earlier tests chose on a page that they share, and gives it."""

    def clear_choices(page):
        open_view(page, "overview")
        page.get_by_role("combobox", name="Show").select_option("Whole run")
        ranks = page.get_by_label("Ranks", exact=True)
        ranks.fill("")
        ranks.press("Enter")
        expect(page.get_by_text("summed over all ranks")).to_be_visible()
        return page

    return clear_choices


@pytest.fixture(scope="session")
def time_axis():
    """`time_axis(page)` gives the start and the end of the Timeline's axis, as Bokeh has them."""
    script = """() => {
        const plot = [...Bokeh.documents[0].all_models].find((m) => m.x_range?.min_interval)
        return [plot.x_range.start, plot.x_range.end]
    }"""
    return lambda page: page.evaluate(script)
