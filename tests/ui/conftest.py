"""A real browser that notes every error and every request that would leave the machine."""

from urllib.parse import urlsplit

import pytest

from mpiscope.dashboard.process import DashboardProcess


@pytest.fixture(scope="session")
def showcase(mpi):
    return mpi.record("showcase.py", ranks=2)


@pytest.fixture(scope="session")
def showcase_url(showcase):
    dashboard = DashboardProcess(showcase.path)
    yield dashboard.url
    dashboard.close()


# Playwright runs an event loop on this thread, which must be gone before other tests start theirs.
@pytest.fixture(scope="module")
def browser(chromium):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 900, "height": 800})
    context.set_default_timeout(60_000)
    page = context.new_page()
    faults = []

    def note_foreign(url):
        address = urlsplit(url)
        if address.scheme not in ("data", "blob", "about") and address.hostname != "127.0.0.1":
            faults.append(f"request to {url}")

    def note_error(message):
        if message.type == "error":
            faults.append(f"console: {message.text} ({message.location['url']})")

    context.on("request", lambda request: note_foreign(request.url))
    page.on("websocket", lambda socket: note_foreign(socket.url))
    page.on("console", note_error)
    page.on("pageerror", lambda error: faults.append(f"uncaught: {error}"))
    yield page
    seen = list(faults)
    context.close()
    assert seen == []
