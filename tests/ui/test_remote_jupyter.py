"""The inline dashboard in a JupyterLab under a base URL, whose other ports are out of reach."""

import json
import re

import pytest
from playwright.sync_api import expect

BASE = "/user/someone/"


@pytest.fixture
def lab(showcase, tmp_path, jupyter_lab):
    """The port, and the address of a notebook that opens a recording."""
    code = f"import mpiscope\nrun = mpiscope.open({str(showcase.path)!r})\nrun"
    cell = {"cell_type": "code", "id": "a", "source": code, "metadata": {}}
    notebook = {
        "cells": [cell | {"outputs": [], "execution_count": None}],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    (tmp_path / "remote.ipynb").write_text(json.dumps(notebook))
    with jupyter_lab(tmp_path, f"--ServerApp.base_url={BASE}") as lab:
        yield lab.port, lab.url("remote.ipynb")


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
