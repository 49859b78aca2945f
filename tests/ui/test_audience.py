"""The second link, which can change nothing."""

import hashlib
import ssl
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

import mpiscope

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


def test_the_audience_sees_the_run_and_cannot_change_it(mpi, browser, tmp_path, wait_until, capsys):
    settings = {"tools": ["delay:seconds=0.00001"], "audience_address": "127.0.0.2"}
    with (
        mpiscope.start(2, output=tmp_path / "run", **settings) as scope,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        theirs, ours = urlsplit(scope.audience_url), urlsplit(scope.url)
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

        owner, audience = context.new_page(), context.new_page()
        owner.goto(f"{scope.url}?view=tool_stack")
        audience.goto(f"{scope.audience_url}?view=tool_stack")
        switch = owner.locator("[data-action=off]")
        expect(switch).to_be_visible()
        expect(audience.locator(".stacks")).to_contain_text("delay")
        expect(audience.locator(".stacks [data-layer]")).to_have_count(0)

        def enabled():
            return scope.stacks().filter(tool="delay")["enabled"].to_list()

        data = switch.evaluate("button => ({...button.dataset})")
        audience.locator(".stacks").evaluate(FORGE, data)
        # A page's messages are handled in order, so the press is over once this view is there.
        audience.get_by_role("tab", name="Overview").click()
        expect(audience.locator('[data-tile="MPI calls"]')).to_be_visible()
        assert enabled() == [True, True]
        owner.locator(".stacks").evaluate(FORGE, data)
        wait_until(lambda: enabled() == [False, False], what="the same press by the owner")

        audience.close()
        server.kill()
        wait_until(lambda: scope.audience_url != theirs.geturl(), what="a new server")
        audience = context.new_page()
        audience.goto(f"{scope.audience_url}?view=tool_stack")
        expect(audience.locator(".stacks")).to_contain_text("delay")
        server = psutil.Process(scope._audience._process.pid)
    assert not server.is_running()


@pytest.mark.parametrize("address", ["", 8080, True])
def test_a_bad_address_starts_nothing(address, tmp_path):
    with pytest.raises(mpiscope.Error, match=r"cannot listen on .* IPv4 address of this machine"):
        mpiscope.start(2, output=tmp_path / "run", audience_address=address)
    assert not (tmp_path / "run").exists()
