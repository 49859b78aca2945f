"""Drawn views, a browser that notes every error and foreign request, and JupyterLab."""

import contextlib
import html
import importlib.util
import json
import os
import re
import secrets
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import pytest

from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.recording.reader import Reader

_LAB_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
    # Every cell is then in the page, whether or not it is in sight.
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
_LAB_OPTIONS = [
    "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]  # fmt: skip


@dataclass(frozen=True)
class Lab:
    port: int
    base: str
    token: str

    def url(self, notebook):
        path = f"{self.base}lab/tree/{quote(notebook)}"
        return f"http://127.0.0.1:{self.port}{path}?token={self.token}"


@pytest.fixture(scope="session")
def jupyter_lab(tmp_path_factory, wait_until, missing):
    """`with jupyter_lab(folder, *options) as lab`: a JupyterLab that asks the network nothing."""
    if not all(map(importlib.util.find_spec, ("jupyterlab", "jupyter_server_proxy"))):
        missing("JupyterLab or its proxy is not installed; they come with mpiscope[lab]")

    @contextlib.contextmanager
    def start(folder, *options, command=(sys.executable, "-m", "jupyterlab")):
        home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
        for plugin, values in _LAB_SETTINGS.items():
            file = home / "lab" / "user-settings" / f"{plugin}.jupyterlab-settings"
            file.parent.mkdir(parents=True)
            file.write_text(json.dumps(values))
        folders = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
        environment = {**os.environ, **folders, "JUPYTER_TOKEN": token}

        def written():
            texts = (file.read_text() for file in home.glob("jpserver-*.json"))
            return next((json.loads(text) for text in texts if text.endswith("}")), None)

        words = [*command, *_LAB_OPTIONS, *options]
        with subprocess.Popen(words, cwd=folder, env=environment) as server:
            try:
                info = wait_until(written, 90, "JupyterLab")
                yield Lab(info["port"], info["base_url"], token)
            finally:
                server.terminate()
                # Jupyter can hang as it shuts down. Its kernels end when it has gone.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(10)
                server.kill()

    return start


@pytest.fixture(scope="session")
def draw():
    """`draw(path, name, selection, focus)` gives the `view`, its `result` and its `text`."""

    def drawn(path, name, selection=EVERYTHING, focus=None):
        view = VIEWS[name](PageActions())
        view.focus = focus or Focus()
        selection = replace(selection, ranks=view.focus.ranks or None)
        result = view.compute(Reader(path).snapshot(), selection, view.settings())
        view.draw(result)
        parts = (
            html.escape(card.title) + " " + card.body.markup
            for card in view.cards
            if card.layout.visible
        )
        words = html.unescape(re.sub(r"<[^>]*>", " ", " ".join(parts))).split()
        return SimpleNamespace(view=view, result=result, text=" ".join(words))

    return drawn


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
