"""Notebooks in the JupyterLab of `mpiscope lab`, under a base URL, as a reader would run them."""

import contextlib
import importlib.util
import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

BASE = "/user/someone/"
LESSON = Path(__file__).parents[2] / "notebooks" / "01-quickstart.ipynb"
CELLS = json.loads(LESSON.read_text(encoding="utf-8"))["cells"]
LAB_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
    # Every cell is then in the page, whether or not it is in sight.
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
LAB_OPTIONS = [
    "--no-browser", "--ip=127.0.0.1", "--port=0", f"--ServerApp.base_url={BASE}",
    "--LabApp.expose_app_in_browser=True",
]  # fmt: skip
OPEN_WITHOUT_KERNEL = """async (path) => {
    const kernelPreference = {shouldStart: false, canStart: false}
    await jupyterapp.commands.execute("docmanager:open", {path, kernelPreference})
}"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory, wait_until, missing):
    if not all(map(importlib.util.find_spec, ("jupyterlab", "jupyter_server_proxy"))):
        missing("JupyterLab or its proxy is not installed; they come with mpiscope[lab]")
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")
    for plugin, values in LAB_SETTINGS.items():
        file = home / "lab" / "user-settings" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex()
    folders = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = {**os.environ, **folders, "JUPYTER_TOKEN": token}

    def server_info():
        texts = (file.read_text() for file in home.glob("jpserver-*.json"))
        return next((json.loads(text) for text in texts if text.endswith("}")), None)

    command = [sys.executable, "-m", "mpiscope", "lab", folder, *LAB_OPTIONS]
    with subprocess.Popen(command, env=environment) as server:
        try:
            address = f"127.0.0.1:{wait_until(server_info, 90, 'JupyterLab')['port']}"

            def url(notebook):
                # A workspace of its own, so that no other test's notebook is opened again.
                path = f"lab/workspaces/{Path(notebook).stem}/tree/{notebook}"
                return f"http://{address}{BASE}{path}?token={token}"

            yield SimpleNamespace(folder=folder, address=address, url=url)
        finally:
            server.terminate()
            # Jupyter can hang as it shuts down. Its kernels end when it has gone.
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()


@pytest.fixture
def lesson(mpi, lab, new_page):
    """The page of a copy of the first lesson, with a shorter solve and a ring that goes on until
    there is a file `enough`, however slow the browser is."""
    text = LESSON.read_text(encoding="utf-8")
    until_told = "import os\\n    while not comm.bcast(os.path.exists('enough')):"
    for old, new in {"for _ in range(40):": until_told, "solve(1500,": "solve(15,"}.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (lab.folder / LESSON.name).write_text(text, encoding="utf-8")
    with new_page(1400, 1000) as page:
        page.goto(lab.url(LESSON.name))
        yield page


@pytest.mark.timeout(480)
def test_numbers_rise_while_a_cell_blocks(lesson, lab):
    page = lesson
    expect(page.get_by_text("| Idle")).to_be_visible()

    def cell(name):
        return page.locator(".jp-Cell").nth([cell["id"] for cell in CELLS].index(name))

    def start(name):
        cell(name).locator(".cm-content").click()
        page.keyboard.press("Control+Enter")

    def finish(name):
        prompt = cell(name).locator(".jp-InputPrompt")
        expect(prompt).to_have_text(re.compile(r"\[\d+\]"), timeout=180_000)
        expect(cell(name).get_by_text("Traceback")).to_have_count(0)

    names = [cell["id"] for cell in CELLS if cell["cell_type"] == "code"]
    for name in names[: names.index("ring")]:
        start(name)
        finish(name)
    dashboard = cell("start").frame_locator("iframe")
    cell("start").locator("iframe").scroll_into_view_if_needed()
    calls = dashboard.locator('[data-tile="MPI calls"]')
    expect(calls).to_be_visible()

    start("ring")
    cell("start").locator("iframe").scroll_into_view_if_needed()
    expect(dashboard.get_by_role("cell", name="ring running")).to_be_visible()
    counts = []
    for _ in range(3):
        expect(calls).not_to_have_text(calls.text_content())
        counts.append(int(calls.text_content().replace(",", "")))
    expect(cell("ring").locator(".jp-InputPrompt")).to_contain_text("*")
    assert counts[0] < counts[1] < counts[2]
    (lab.folder / "enough").touch()
    finish("ring")

    for name in names[names.index("ring") + 1 : names.index("static-view") + 1]:
        start(name)
        finish(name)
    static_view = cell("static-view").frame_locator("iframe")
    expect(static_view.get_by_text("90 messages")).to_be_visible()
    expect(static_view.locator(".bk-Figure")).to_have_count(2)
    start("close")
    finish("close")
    expect(dashboard.locator(".state:visible")).to_have_text("Finished")
    expect(dashboard.get_by_text("The dashboard has closed")).to_contain_text(str(lab.folder))
    cell("close").locator(".cm-content").fill("%%px\nprint(1)")
    start("close")
    expect(cell("close").locator(".jp-OutputArea")).to_contain_text("The scope is closed")


def write_notebook(path, cells):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = {"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5}
    path.write_text(json.dumps(notebook))


@pytest.fixture
def remote(showcase, lab, browser):
    """A page that reaches Jupyter's port alone, as through an SSH tunnel, and has a notebook that
    opens a recording and takes a static view. Its requests fail on purpose, so none is a fault."""
    codes = [f"import mpiscope\nrun = mpiscope.open({str(showcase.path)!r})\nrun"]
    codes.append("run.view('messages')")
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [blank | {"id": f"c{number}", "source": code} for number, code in enumerate(codes)]
    write_notebook(lab.folder / "remote.ipynb", cells)
    with browser.new_page(viewport={"width": 1300, "height": 1000}) as page:
        page.set_default_timeout(90_000)
        elsewhere = re.compile(rf"^http://(?!{re.escape(lab.address)}/)")
        page.route(elsewhere, lambda route: route.abort())
        page.goto(lab.url("remote.ipynb"))
        yield page


@pytest.mark.timeout(480)
def test_the_dashboard_comes_through_the_proxy_and_a_static_view_outlives_the_kernel(
    remote, lab, wait_until
):
    page, sockets = remote, []
    page.on("websocket", lambda socket: sockets.append(socket.url))
    # At first, Jupyter answers as one without the proxy does.
    proxy = f"**{BASE}proxy/**"
    page.route(proxy, lambda route: route.fulfill(status=404))
    expect(page.get_by_text("| Idle")).to_be_visible()
    cell = page.locator(".jp-Cell").first
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")

    advice = cell.get_by_role("alert").filter(has_text="cannot reach")
    expect(advice).to_contain_text("pip install jupyter-server-proxy")
    expect(advice).to_contain_text(re.compile(r"ssh -L (\d+):127\.0\.0\.1:\1 \S+"))

    page.unroute(proxy)
    advice.get_by_role("button", name="try again").click()
    dashboard = cell.frame_locator("iframe")
    dashboard.get_by_role("tab", name="Messages").click()
    expect(dashboard.get_by_text("40 messages").first).to_be_visible()
    expect(advice).to_be_hidden()
    through = f"ws://{lab.address}{BASE}proxy/"
    assert any(socket.startswith(through) for socket in sockets)

    # A frame that is made anew, as in a reloaded notebook, opens where the last one was.
    link = cell.get_by_role("link", name="Open in a tab")
    expect(link).to_have_attribute("href", re.compile(r"\?view=messages$"))
    first_frame = cell.locator("iframe").element_handle()
    cell.locator(".cm-content").fill("run")
    page.keyboard.press("Control+Enter")
    page.wait_for_function("frame => !frame.isConnected", arg=first_frame)
    expect(dashboard.get_by_text("40 messages").first).to_be_visible()

    page.locator(".jp-Cell").nth(1).locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect_static_view(page)
    page.keyboard.press("Control+s")
    saved = lab.folder / "remote.ipynb"
    wait_until(lambda: "srcdoc" in (text := saved.read_text()) and text.endswith("}\n"))

    # The kernel ends, and the dashboard with it. A copy of the notebook has never had one.
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    (lab.folder / "kept.ipynb").write_text(saved.read_text())
    page.evaluate(OPEN_WITHOUT_KERNEL, "kept.ipynb")
    expect(page.get_by_role("tab", name="kept.ipynb", selected=True)).to_be_visible()
    expect_static_view(page)

    # In other hands it is not trusted, and says so.
    write_notebook(lab.folder / "given.ipynb", json.loads(saved.read_text())["cells"][1:])
    page.evaluate(OPEN_WITHOUT_KERNEL, "given.ipynb")
    expect(page.locator("p:visible", has_text="trust this notebook")).to_be_visible()


def expect_static_view(page):
    # A notebook behind another tab keeps its box, so `:visible` would match it too.
    cell = page.locator(".jp-NotebookPanel").last.locator(".jp-Cell").nth(1)
    static_view = cell.frame_locator("iframe")
    expect(static_view.get_by_text("40 messages, 40 KiB in all")).to_be_visible()
    expect(static_view.locator(".bk-Figure:visible")).to_have_count(2)
    expect(cell.get_by_text("trust this notebook")).to_be_hidden()
