"""`mpiscope export`, read back with Perfetto's own schema."""

import os
import pty
from collections import defaultdict

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

pytestmark = pytest.mark.any_mpi

EXCHANGE = """
from mpi4py import MPI
import os, sys, time, mpiscope
comm = MPI.COMM_WORLD
with mpiscope.region("outer"), mpiscope.region("<inner> é"):
    for tag in range(5):
        if comm.rank == 0:
            comm.Send(bytes(10 + tag), 1, tag)
        else:
            comm.Irecv(bytearray(100), 0, tag).Wait()
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""
FLOOD_AND_HANG = """
from mpi4py import MPI

for _ in range(50_000):
    MPI.COMM_SELF.Barrier()
MPI.COMM_WORLD.Barrier()
MPI.COMM_WORLD.Recv(bytearray(1))
"""


def read(path):
    """Slices and instants as Perfetto builds them: by time, with a stack for each track."""
    packets = Trace.FromString(path.read_bytes()).packet
    tracks = {p.track_descriptor.uuid: p.track_descriptor for p in packets}
    stacks, items = defaultdict(list), []
    events = (packet for packet in packets if packet.HasField("track_event"))
    events = (packet for packet in events if packet.track_event.type != TrackEvent.TYPE_COUNTER)
    for packet in sorted(events, key=lambda packet: packet.timestamp):
        event = packet.track_event
        track, stack = tracks[event.track_uuid], stacks[event.track_uuid]
        if event.type == TrackEvent.TYPE_SLICE_END:
            stack.pop()["end_ns"] = packet.timestamp
            continue
        item = {a.name: getattr(a, a.WhichOneof("value")) for a in event.debug_annotations} | {
            "name": event.name,
            "track": track.name.split()[0],
            "owner": tracks[track.parent_uuid].name,
            "start_ns": packet.timestamp,
            "end_ns": None,
            "inside": stack[-1]["name"] if stack else None,
            "from": list(event.flow_ids),
            "to": list(event.terminating_flow_ids),
            "instant": event.type == TrackEvent.TYPE_INSTANT,
        }
        items.append(item)
        if not item["instant"]:
            stack.append(item)
    return items


@pytest.fixture(scope="module")
def exchange(mpi, wait_until, tmp_path_factory):
    """Its ranks rest until each has a sample of its memory, so that the recording lacks nothing."""
    stop = tmp_path_factory.mktemp("rest") / "stop"
    with mpi.start(mpi.script(EXCHANGE), args=[stop]) as job:
        wait_until(lambda: job.recording._snapshot().table("memory")["rank"].n_unique() == 2)
        stop.touch()
        assert job.wait().status == 0, job.stderr
    return job.recording


def test_calls_arrows_and_regions_are_the_recordings(exchange, cli, tmp_path):
    done = cli("export", exchange.path, "--format", "perfetto", "-o", "run.pftrace")
    assert done.returncode == 0, done.stderr
    assert "5 message arrows" in done.stderr
    assert "Incomplete" not in done.stderr
    assert (tmp_path / "run.pftrace").stat().st_mode & 0o777 == 0o600
    items = read(tmp_path / "run.pftrace")

    calls = [item for item in items if item["track"] == "thread" and not item["instant"]]
    assert sorted((c["owner"], c["start_ns"], c["end_ns"], c["name"]) for c in calls) == sorted(
        (f"rank {rank}", *rest)
        for rank, *rest in exchange.calls()["rank", "start_ns", "end_ns", "function"].rows()
    )
    assert {call["line"] for call in calls if call["name"] == "MPI_Send"} == {8}

    tails = [item for item in items if item["from"]]
    heads = {item["to"][0]: item for item in items if item["to"]}
    assert [(tail["tag"], tail["bytes"]) for tail in tails] == [(t, 10 + t) for t in range(5)]
    for tail, received_ns in zip(tails, exchange.messages()["received_ns"], strict=True):
        head = heads.pop(tail["from"][0])
        assert (tail["owner"], tail["inside"]) == ("rank 0", "MPI_Send")
        assert (head["owner"], head["inside"]) == ("rank 1", "MPI_Wait")
        assert (head["tag"], head["start_ns"]) == (tail["tag"], received_ns)
    assert not heads

    regions = [item for item in items if item["track"] == "regions"]
    assert sorted((r["name"], r["start_ns"], r["end_ns"]) for r in regions) == sorted(
        exchange.regions()["name", "start_ns", "end_ns"].rows()
    )
    assert {item["track"] for item in items} - {"samples"} == {"thread", "regions"}


def test_losses_and_unfinished_calls_are_marked(mpi, cli, tmp_path, wait_until):
    with mpi.start(mpi.script(FLOOD_AND_HANG), env={"MPISCOPE_RING_RECORDS": "1024"}) as job:
        run = job.recording
        wait_until(lambda: run.ranks()["function"].to_list() == ["MPI_Recv"] * 2)
    done = cli("export", run.path, "-o", "run.pftrace")
    assert "Incomplete: " in done.stderr
    items = read(tmp_path / "run.pftrace")
    lost = sum(item["count"] for item in items if item["name"] == "lost calls")
    assert lost == run.drops().filter(name="calls")["count"].sum() > 0
    assert any(f"lost {lost:,} call" in i["name"] for i in items if i["track"] == "Incomplete")
    unfinished = {(item["owner"], item["name"]) for item in items if item["end_ns"] is None}
    assert ("rank 0", "MPI_Recv") in unfinished


@pytest.mark.parametrize(
    ("words", "label"),
    [(("export", "-o", "t"), b"Writing the trace"), (("report",), b"Finding waits")],
)
def test_a_terminal_gets_a_progress_bar(exchange, cli, words, label):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        done = cli(words[0], exchange.path, *words[1:], stderr=stderr, env={"TERM": "xterm"})
        assert done.returncode == 0
        stderr.write(b"the end")
        stderr.flush()
        shown = b""
        while b"the end" not in shown:
            shown += os.read(terminal.fileno(), 65536)
    assert label in shown


@pytest.mark.parametrize("words", [("export", "-o"), ("report", "--html")])
def test_no_file_is_overwritten(exchange, cli, tmp_path, words):
    (tmp_path / "kept").write_text("mine")
    done = cli(words[0], exchange.path, words[1], "kept")
    assert (done.returncode, (tmp_path / "kept").read_text()) == (2, "mine")
    assert "kept already exists" in done.stderr
