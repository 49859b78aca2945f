"""A notebook in a JupyterLab under a base URL, whose other ports are out of reach."""

import json
import re

import pytest
from playwright.sync_api import expect

BASE = "/user/someone/"
STILL = "run.view('messages')"


def write_notebook(path, cells):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = {"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5}
    path.write_text(json.dumps(notebook))


@pytest.fixture
def lab(showcase, tmp_path, jupyter_lab):
    """It has a notebook that opens a recording, and takes a still."""
    codes = [f"import mpiscope\nrun = mpiscope.open({str(showcase.path)!r})\nrun", STILL]
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [blank | {"id": f"c{number}", "source": code} for number, code in enumerate(codes)]
    write_notebook(tmp_path / "remote.ipynb", cells)
    with jupyter_lab(tmp_path, f"--ServerApp.base_url={BASE}") as lab:
        yield lab


def test_the_dashboard_comes_through_the_proxy_and_a_still_outlives_the_kernel(
    lab, browser, tmp_path, wait_until
):
    port, url = lab.port, lab.url("remote.ipynb")
    with browser.new_context(viewport={"width": 1300, "height": 1000}) as context:
        context.set_default_timeout(60_000)
        # As through an SSH tunnel, the browser reaches Jupyter's port alone.
        elsewhere = re.compile(rf"^http://(?!127\.0\.0\.1:{port}/)")
        context.route(elsewhere, lambda route: route.abort())
        # At first, Jupyter answers as one without the proxy does.
        proxy = f"**{BASE}proxy/**"
        context.route(proxy, lambda route: route.fulfill(status=404))
        page = context.new_page()
        sockets = []
        page.on("websocket", lambda socket: sockets.append(socket.url))
        page.goto(url)
        expect(page.get_by_text("| Idle")).to_be_visible()
        cell = page.locator(".jp-Cell").first
        cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")

        advice = cell.get_by_role("alert").filter(has_text="cannot reach")
        expect(advice).to_contain_text("pip install jupyter-server-proxy")
        expect(advice).to_contain_text(re.compile(r"ssh -L (\d+):127\.0\.0\.1:\1 \S+"))

        context.unroute(proxy)
        advice.get_by_role("button", name="try again").click()
        dashboard = cell.frame_locator("iframe")
        dashboard.get_by_role("tab", name="Messages").click()
        expect(dashboard.get_by_text("40 messages").first).to_be_visible()
        expect(advice).to_be_hidden()
        through = f"ws://127.0.0.1:{port}{BASE}proxy/"
        assert any(socket.startswith(through) for socket in sockets)

        page.locator(".jp-Cell").nth(1).locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        expect_still(page)
        page.keyboard.press("Control+s")
        saved = tmp_path / "remote.ipynb"
        wait_until(lambda: "srcdoc" in (text := saved.read_text()) and text.endswith("}\n"))
        page.close()

        # The kernel ends, and the dashboard with it. No other can start.
        sessions, token = f"http://127.0.0.1:{port}{BASE}api/sessions", {"token": lab.token}
        [session] = context.request.get(sessions, params=token).json()
        assert context.request.delete(f"{sessions}/{session['id']}", params=token).ok
        context.route(re.compile("/api/(sessions|kernels)"), lambda route: route.fulfill(json=[]))
        page = context.new_page()
        page.goto(url)
        expect_still(page)

        # In other hands it is not trusted, and says so.
        write_notebook(tmp_path / "given.ipynb", json.loads(saved.read_text())["cells"][1:])
        page.goto(lab.url("given.ipynb"))
        expect(page.locator("p:visible", has_text="trust this notebook")).to_be_visible()


def expect_still(page):
    cell = page.locator(".jp-Cell").nth(1)
    still = cell.frame_locator("iframe")
    expect(still.get_by_text("40 messages, 40 KiB in all")).to_be_visible()
    expect(still.locator(".bk-Figure:visible")).to_have_count(2)
    expect(cell.get_by_text("trust this notebook")).to_be_hidden()
