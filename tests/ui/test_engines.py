"""The dashboard of a notebook's engines: its audience's link, and the banner of a hang."""

import hashlib
import re
import ssl
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

import mpiscope
from mpiscope import _log
from mpiscope.dashboard.views import VIEWS
from mpiscope.protocol.demo import CurrentScene, SceneRequest

HANG = """\
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 1:
    raise ValueError("<img src=x>")
MPI.COMM_WORLD.recv(source=1)
"""
# A button such as the owner's page has, pressed where the server has drawn none.
FORGE = """(stacks, data) => {
  const button = stacks.appendChild(document.createElement("button"))
  Object.assign(button.dataset, data)
  button.click()
}"""


def status(url, certificate=None):
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cadata=certificate))
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(url) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.fixture(scope="module")
def scope(mpi, tmp_path_factory):
    settings = {"tools": ["delay:seconds=0.00001"], "audience_address": "127.0.0.2"}
    with mpiscope.start(2, output=tmp_path_factory.mktemp("engines") / "run", **settings) as scope:
        yield scope
        audience = scope._audience
    assert audience is None or audience._process.returncode is not None


@pytest.fixture(scope="module")
def page(scope, new_page):
    with new_page() as page:
        page.goto(scope.url)
        yield page


def test_the_audience_has_its_own_address_token_and_certificate(scope, capsys):
    first = scope.audience_url
    scope._audience._process.kill()
    scope._audience._process.wait()
    # All that follows holds for the server that replaces a dead one.
    theirs, ours = urlsplit(scope.audience_url), urlsplit(scope.url)
    assert theirs.path != urlsplit(first).path
    assert (theirs.hostname, ours.hostname) == ("127.0.0.2", "127.0.0.1")
    server = psutil.Process(scope._audience._process.pid)
    listening = [c.laddr for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.2", theirs.port)]
    assert status(ours._replace(path=theirs.path).geturl()) == 403
    certificate = ssl.get_server_certificate((theirs.hostname, theirs.port))
    fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()
    assert f"fingerprint is {fingerprint}." in capsys.readouterr().err
    with pytest.raises(OSError, match=r"reset|closed"):
        status(theirs._replace(scheme="http").geturl())
    for path in ("/", ours.path):
        assert status(theirs._replace(path=path).geturl(), certificate) == 403
    assert status(f"{scope.audience_url}components/this/Class/css/x.css", certificate) == 404


@pytest.fixture(scope="module")
def audience(scope, new_page):
    with new_page(ignore_https_errors=True) as page:
        with page.expect_websocket() as socket:
            reply = page.goto(f"{scope.audience_url}?view=tool_stack")
        assert reply.security_details()["protocol"].startswith("TLS")
        assert socket.value.url.startswith("wss://127.0.0.2:")
        yield page


def test_the_audience_follows_the_run_and_cannot_change_it(scope, page, audience, open_view):
    def state():
        stacks = scope.stacks().filter(tool="delay").sort("generation")
        return stacks["enabled"].to_list()[-2:], SceneRequest.from_info(scope.info())

    def announce(scene, view):
        current = CurrentScene(("one", "two"), scene, "A caption.", f"in {scene}", view)
        scope._collector.update_info(current.to_info())

    def press_both(target):
        target.locator(".scenes").evaluate(FORGE, {"action": "Two", "scene": "two"})
        target.locator(".stacks").evaluate(FORGE, switch_data)

    announce("one", "tool_stack")
    open_view(page, "tool_stack")
    expect(page.get_by_role("heading", name="Ranks 0 and 1")).to_be_visible()
    switch = page.locator("[data-action=off]")
    switch_data = switch.evaluate("button => ({...button.dataset})")
    expect(audience.locator(".stacks")).to_contain_text("delay")
    expect(audience.locator(".scenes")).to_contain_text("One")
    assert audience.locator(".stacks [data-layer], .scenes button").count() == 0
    press_both(audience)
    # A page's messages are handled in order, so the presses are over once this view is there.
    audience.locator(".badge").click()
    expect(audience.get_by_text(VIEWS["dropped"].help_text)).to_be_visible()
    assert state() == ([True, True], None)

    press_both(page)
    expect(switch).to_have_count(0)
    expect(audience.get_by_text("Changing the scene")).to_be_visible()
    assert state() == ([False, False], SceneRequest("two"))
    announce("two", "sessions")
    expect(audience.get_by_role("tab", name="Sessions", selected=True)).to_be_visible()
    expect(audience.locator("select[aria-label=Show]")).to_have_value("Region: in two")
    expect(page.get_by_role("tab", name="Sessions", selected=True)).to_be_visible()


def test_a_cell_is_tuned_only_after_the_user_has_agreed(scope, page, reset, open_view):
    engines = scope.client[:]
    engines.execute("from mpi4py.MPI import COMM_WORLD as comm; runs, n = [], 0", block=True)
    engines.execute("runs.append(1); n += 1; comm.Bcast(bytearray(8))  # <img src=x>", block=True)
    open_view(reset(page), "variables")
    expect(page.get_by_role("combobox", name="Cell")).to_contain_text("cell 2")
    page.get_by_role("button", name="Tune…").click()
    expect(page.locator(".notice", has_text="many times")).to_contain_text("# <img src=x>")
    assert engines["runs"] == [[1], [1]]

    page.get_by_role("button", name="Start", exact=True).click()
    effort = page.get_by_text(re.compile(r"[1-9]\d* trials? of cell 2"))
    # As the Stop button does, which is gone if there was nothing to try.
    effort.evaluate(FORGE, {"action": "stop"})
    expect(page.get_by_role("button", name="Tune…")).to_be_visible()
    assert min(map(len, engines["runs"])) > 1
    assert engines["n"] == [1, 1]


def test_an_error_that_nothing_catches_goes_to_the_log(scope, page, open_view):
    open_view(page, "overview")
    page.locator(".alerts").evaluate(FORGE, {"action": "restart", "generation": "no number"})
    open_view(page, "messages")
    logged = _log.path().read_text()
    assert "ValueError: invalid literal for int() with base 10: 'no number'" in logged
    assert urlsplit(scope.url).path not in logged


def test_the_banner_explains_a_hang_and_restarts_the_engines(scope, page, reset, wait_until):
    url = scope.url
    reset(page)
    cell = scope.client[:].execute(HANG, block=False)
    banner = page.get_by_role("alert")
    expect(banner).to_contain_text("it raised ValueError (<img src=x>) at cell")
    expect(banner).to_contain_text("line 4 (`raise ValueError(")
    expect(page.get_by_text(VIEWS["overview"].help_text)).to_be_visible()
    banner.get_by_role("button", name="Diagnosis").click()
    expect(page.locator(".graph circle")).to_have_count(2)
    expect(page.locator(".graph polygon")).to_have_count(1)
    waiting = page.locator("section", has_text="Rank 0: recv")
    expect(waiting.get_by_role("cell", name="Barrier", exact=True)).to_be_visible()
    expect(page.locator(".stack-tree li", has_text="Rank 0")).to_contain_text("recv(source=1)")
    failed = page.locator("section", has_text="Rank 1: raised").locator(".frames")
    expect(failed).to_contain_text("raise ValueError", use_inner_text=True)
    expect(failed).not_to_contain_text("interactiveshell.py", use_inner_text=True)
    failed.get_by_text("of IPython").click()
    expect(failed).to_contain_text("interactiveshell.py", use_inner_text=True)

    page.locator(".finding .pick").first.click()
    expect(page.get_by_role("button", name="Clear Suspected missing rank")).to_be_visible()
    page.get_by_role("tab", name="Overview").click()
    expect(page.get_by_role("button", name="rank 1", pressed=True)).to_be_visible()
    expect(page.get_by_role("button", name="line 5", pressed=True).last).to_be_visible()
    first_card = page.get_by_role("heading", name="What would save most time")
    page.evaluate("scrollTo(0, 0)")
    under_the_banner = first_card.bounding_box()["y"]

    banner.get_by_role("button", name="Restart").dblclick()
    wait_until(cell.ready, 60, "the blocked cell's release")
    expect(banner).to_be_hidden()
    assert first_card.bounding_box()["y"] == under_the_banner
    assert scope.client[:].apply_sync(abs, -1) == [1, 1]
    assert scope.ranks()["generation"].to_list() == [0, 0, 1, 1]
    assert scope.url == url
    errors = mpiscope.open(scope.path).ranks()["error"]
    assert errors.to_list() == [None, "ValueError: <img src=x>", None, None]


def test_the_audience_sees_the_run_end_over_https(scope, audience, reset):
    reset(audience)
    expect(audience.locator(".state:visible")).to_have_text("● Live")
    scope.client[:].execute("from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()", block=True)
    scope.close()
    expect(audience.get_by_text("The dashboard has closed")).to_be_in_viewport()
    expect(audience.locator(".state:visible")).to_have_text("Finished")
    calls = scope.profile()["calls"].sum()
    expect(audience.locator('[data-tile="MPI calls"]')).to_have_text(f"{calls:,}")
