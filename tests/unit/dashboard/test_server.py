"""The dashboard's process: who gets in, and where it listens."""

import http.client
import re
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

import mpiscope
from mpiscope.dashboard.server.certificate import self_signed
from mpiscope.dashboard.server.process import DashboardProcess

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg==",
}
ROUTES = ["", "ws", "metadata", "autoload.js", "favicon.ico", "static/js/bokeh.min.js"]


@pytest.fixture(scope="module")
def dashboard(empty):
    started = DashboardProcess(empty)
    yield started
    started.close()


def get(dashboard, path, headers=None, method="GET"):
    connection = http.client.HTTPConnection(urlsplit(dashboard.url).netloc, timeout=60)
    try:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode(errors="replace")
    finally:
        connection.close()


def token(dashboard):
    return urlsplit(dashboard.url).path.strip("/")


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_answers_without_the_whole_token(dashboard, route):
    secret = token(dashboard)
    for path in (f"/{route}", f"/{secret[:-1]}/{route}", f"/{secret}x/{route}", f"//{route}"):
        status, _, body = get(dashboard, path)
        assert status == 403
        assert "token" in body
        assert secret not in body


def test_no_method_answers_without_the_token_and_a_large_body_is_not_awaited(dashboard):
    for method in ("HEAD", "POST", "PUT", "DELETE", "OPTIONS"):
        assert get(dashboard, "/autoload.js", method=method)[0] == 403
    assert get(dashboard, "/", {"Content-Length": str(10**7)}, "POST")[0] == 400


def test_the_token_leads_to_no_file_of_the_users(dashboard, empty):
    manifest = empty / "manifest.json"
    up = "../" * 20
    for route in (
        f"static/{up}{manifest}",
        f"static/{manifest}",
        f"static/extensions/panel/{up}{manifest}",
        f"components/mpiscope.dashboard.widgets.components/Html/_esm/{manifest}",
        f"components/mpiscope.dashboard.widgets.components/Html/stylesheets/{up}{manifest}",
    ):
        assert get(dashboard, f"/{token(dashboard)}/{route}")[0] in (400, 403, 404), route


def test_page_and_scripts_answer_with_the_token(dashboard):
    status, headers, page = get(dashboard, f"/{token(dashboard)}/")
    assert status == 200
    assert "default-src 'self'" in headers["Content-Security-Policy"]
    assert headers["Referrer-Policy"] == "no-referrer"
    addresses = re.findall(r'(?:src|href)="((?!data:)[^"]+)"', page)
    assert addresses
    for address in addresses:
        assert get(dashboard, f"/{token(dashboard)}/{address}")[0] == 200, address


def test_address_works_without_its_last_slash(dashboard):
    status, headers, _ = get(dashboard, f"/{token(dashboard)}")
    assert (status, headers["Location"]) == (302, f"{token(dashboard)}/")


def test_websocket_needs_the_token_even_with_a_session(dashboard):
    page = get(dashboard, f"/{token(dashboard)}/")[2]
    session = re.search(r'"token":"([^"]+)"', page)[1]
    headers = {**UPGRADE, "Sec-WebSocket-Protocol": f"bokeh, {session}"}
    assert get(dashboard, "/ws", headers)[0] == 403
    assert get(dashboard, f"/{token(dashboard)}/ws", headers)[0] == 101


def test_listens_on_loopback_only_and_keeps_the_token_to_itself(dashboard):
    port = urlsplit(dashboard.url).port
    process = psutil.Process(dashboard._process.pid)
    listening = [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", port)]
    assert len(token(dashboard)) >= 32
    assert token(dashboard) not in " ".join([*process.cmdline(), *process.environ().values()])


def test_its_owner_need_not_load_panel():
    modules = "mpiscope.dashboard.server.process, mpiscope.dashboard.server.address"
    code = f"import sys, {modules}; sys.exit(bool({{'panel', 'bokeh'}} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("address", ["", 8080, True])
def test_a_bad_audience_address_is_refused(address, tmp_path):
    with pytest.raises(mpiscope.Error, match=r"cannot listen on .* IPv4 address of this machine"):
        mpiscope.start(2, output=tmp_path / "run", audience_address=address)
    assert not (tmp_path / "run").exists()


def test_a_certificate_is_made_by_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert re.fullmatch("[0-9a-f]{64}", self_signed("127.0.0.2")[1])
