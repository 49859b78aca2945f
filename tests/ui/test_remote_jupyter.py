"""The inline dashboard in a JupyterLab under a base URL, whose other ports are out of reach."""

import importlib.util
import json
import os
import re
import secrets
import subprocess
import sys

import pytest
from playwright.sync_api import expect

BASE = "/user/someone/"


@pytest.fixture
def lab(showcase, tmp_path, wait_until, missing):
    """The port, and the address of a notebook that opens a recording."""
    if not all(map(importlib.util.find_spec, ("jupyterlab", "jupyter_server_proxy"))):
        missing("JupyterLab or its proxy is not installed; they come with mpiscope[lab]")
    code = f"import mpiscope\nrun = mpiscope.open({str(showcase.path)!r})\nrun"
    cell = {"cell_type": "code", "id": "a", "source": code, "metadata": {}}
    notebook = {
        "cells": [cell | {"outputs": [], "execution_count": None}],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    (tmp_path / "remote.ipynb").write_text(json.dumps(notebook))
    home, token = tmp_path / "jupyter", secrets.token_hex()
    folders = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    command = [
        sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1",
        "--port=0", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        f"--ServerApp.base_url={BASE}",
    ]  # fmt: skip
    environment = {**os.environ, **folders, "JUPYTER_TOKEN": token}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            info = home / f"jpserver-{server.pid}.json"
            wait_until(lambda: info.exists() and info.read_text().endswith("}"), 90, "JupyterLab")
            port = json.loads(info.read_text())["port"]
            url = f"http://127.0.0.1:{port}{BASE}lab/tree/remote.ipynb?token={token}"
            yield port, url
        finally:
            server.terminate()


def test_the_cell_says_what_is_missing_and_then_uses_the_proxy(lab, browser):
    port, url = lab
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
