"""What another user of the node could see or reach of a scope."""

import base64
import contextlib
import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import polars as pl
import psutil
import pytest
import zmq

import mpiscope

pytestmark = pytest.mark.any_mpi


@pytest.fixture(scope="module")
def scope(mpi, tmp_path_factory):
    usual = os.umask(0)
    try:
        output = tmp_path_factory.mktemp("privacy") / "run"
        # With an address the hub has keys.
        with mpiscope.start(2, output=output, hub_address="127.0.0.1") as scope:
            scope.client[:].execute("from mpi4py import MPI; MPI.COMM_WORLD.Barrier()").get(30)
            yield scope
    finally:
        os.umask(usual)


def connection(scope):
    return json.loads(Path(scope.client.cluster.controller.connection_files["client"]).read_text())


def is_private(path):
    """Whether its own mode or its directory's keeps others out."""
    return any(os.stat(each).st_mode & 0o077 == 0 for each in (path, os.path.dirname(path)))


def test_files_sockets_and_segments_are_the_users_alone(scope):
    cluster = scope.client.cluster
    files = [*cluster.controller.connection_files.values(), cluster.cluster_file]
    files += [cluster.controller.output_file, cluster.engine_set.output_file]
    sockets = [
        each.laddr
        for process in psutil.Process().children(recursive=True)
        for each in process.net_connections("unix")
        if "/mpiscope-" in each.laddr
    ]
    assert sockets
    assert [path for path in [*files, *sockets] if not is_private(path)] == []
    assert scope.path.stat().st_mode & 0o777 == 0o700
    assert (scope.path / "manifest.json").stat().st_mode & 0o777 == 0o600
    segments = []
    for descriptor in Path(f"/proc/{scope.ranks()['pid'][0]}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:mpiscope" in os.readlink(descriptor):
                segments.append(descriptor.stat().st_mode & 0o777)
    assert set(segments) == {0o600}


def test_the_output_of_cells_cannot_be_overheard(scope):
    found = connection(scope)
    with zmq.Context() as context, context.socket(zmq.SUB) as listener:
        listener.linger = 0
        with listener.get_monitor_socket() as monitor:
            listener.connect(f"{found['interface']}:{found['iopub']}")
            events = []
            while not {zmq.EVENT_DISCONNECTED, zmq.EVENT_HANDSHAKE_SUCCEEDED} & set(events):
                assert monitor.poll(30_000)
                events.append(int.from_bytes(monitor.recv_multipart()[0][:2], "little"))
            listener.disable_monitor()
    assert zmq.EVENT_HANDSHAKE_SUCCEEDED not in events


def test_no_secret_is_on_a_command_line_or_in_the_recording(scope):
    ticket = scope.client[0].apply_sync(os.getenv, "MPISCOPE_RELAY").split(":")[1]
    keys = re.findall(r'"([^"]{40})"', base64.urlsafe_b64decode(ticket).decode())
    assert len(keys) >= 3
    token = urlsplit(scope.url).path.strip("/")
    secrets = [ticket, *keys, token, connection(scope)["curve_serverkey"]]
    seen = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seen += process.cmdline()
    assert "ipyparallel.engine" in seen
    dashboard = psutil.Process(scope._dashboard._process.pid)
    scope.close()
    assert not dashboard.is_running()
    for path in scope.path.iterdir():
        seen.append(path.read_bytes().decode("latin-1"))
        if path.suffix == ".parquet":
            seen.append(str(pl.read_parquet(path).rows()))
    assert any(
        "from mpi4py import MPI; MPI" in text for text in scope._snapshot().table("sources")["text"]
    )
    assert [secret for secret in secrets if any(secret in text for text in seen)] == []
