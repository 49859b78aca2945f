"""The relay or the hub is killed or stopped, on one node."""

import json
import signal
import warnings

import polars as pl
import psutil
import pytest

import mpiscope
from mpiscope.control.agents import Agents
from mpiscope.protocol import relay_hub
from mpiscope.protocol.commands import Refresh

pytestmark = pytest.mark.any_mpi

RING_RECORDS = 32
SMALL_RING = {"MPISCOPE_RING_RECORDS": str(RING_RECORDS)}
CALLS_A_TURN = 3


class Ring:
    """programs/nodes/ring.py, once its first turns are in the recording."""

    def __init__(self, mpi, wait_until, **settings):
        self.run, self._wait_until = mpi.start("nodes/ring.py", **settings), wait_until
        self.collector = self.run.collector
        self.recording = self.run.recording
        with warnings.catch_warnings(action="ignore"):
            wait_until(lambda: "MPI_Bcast" in self.recording.profile()["function"], 60)
        wait_until((self.run.path.parent / "turn").exists)

    def turn(self):
        return int((self.run.path.parent / "turn").read_text())

    def go_on(self, turns):
        goal = self.turn() + turns
        self._wait_until(lambda: self.turn() >= goal, what="the program to go on")

    def finish(self):
        """How many turns it made."""
        (self.run.path.parent / "stop").touch()
        assert self.run.wait().status == 0, self.run.stderr
        return len(json.loads(self.run.stdout)[0]["wall_ns"])


def assert_all_kept_or_counted(recording, turns):
    ranks = recording.ranks()
    assert ranks["state"].to_list() == ["finished"] * 2
    assert recording.profile().filter(function="MPI_Sendrecv")["calls"].to_list() == [turns] * 2
    with warnings.catch_warnings(action="ignore"):
        calls = recording.calls()
    drops = recording.drops().filter(name="calls")
    for rank in ranks.iter_rows(named=True):
        kept = calls.filter(rank=rank["rank"])
        lost = drops.filter(rank=rank["rank"])["count"].sum()
        assert kept["seq"].is_unique().all()
        assert kept["repeats"].sum() + lost + rank["filtered"] == rank["made"]


def is_steered(collector):
    replies = Agents(collector).send(Refresh(), timeout_s=2)
    return bool(replies.results) and not replies.errors


def test_a_stopped_relay_or_hub_holds_nothing_up_and_the_gap_is_counted(mpi, wait_until):
    ring = Ring(mpi, wait_until, env=SMALL_RING)
    # A relay that is slow to wake puts a whole ring in each of the batches that may be under way.
    for process, rings in ((ring.collector._relay, 2), (ring.collector._hub, relay_hub.WINDOW + 2)):
        before = ring.recording.drops()["count"].sum()
        process.send_signal(signal.SIGSTOP)
        try:
            ring.go_on(rings * RING_RECORDS // CALLS_A_TURN)
            assert mpiscope.open(ring.run.path).ranks().height == 2
        finally:
            process.send_signal(signal.SIGCONT)
        wait_until(lambda before=before: ring.recording.drops()["count"].sum() > before)
    assert_all_kept_or_counted(ring.recording, ring.finish())
    assert "transport" in ring.recording.drops()["stage"]


def test_a_new_relay_takes_over_from_one_that_is_killed_with_batches_under_way(mpi, wait_until):
    ring = Ring(mpi, wait_until, env=SMALL_RING, tools=["sync_sends"])
    # What the relay reads meanwhile is neither in the recording nor any longer in the rings.
    ring.collector._hub.send_signal(signal.SIGSTOP)
    try:
        ring.go_on(60)
        ring.collector._relay.kill()
        ring.go_on(20)
    finally:
        ring.collector._hub.send_signal(signal.SIGCONT)
    wait_until(lambda: is_steered(ring.collector))
    assert_all_kept_or_counted(ring.recording, ring.finish())
    assert ring.recording.stacks()["tool"].to_list() == ["recorder", "sync_sends"] * 2
    assert ring.recording.profile().filter(function="MPI_Bcast")["line"].is_not_null().all()


# The agent gets the answer that it would while the program's thread is replacing the relay.
OUTRUN = """
import os, time
from mpi4py import MPI
from mpiscope.rank import probe
ask, refusals = probe.current().commands, [None]
probe.current().commands = lambda: refusals.pop() if refusals else ask()
open("ready", "w").close()
while not os.path.exists("stop"):
    time.sleep(0.01)
assert not refusals
"""


def test_an_agent_that_finds_no_relay_at_first_asks_again(mpi, wait_until):
    run = mpi.start(mpi.script(OUTRUN), ranks=1)
    wait_until((run.path.parent / "ready").exists)
    wait_until(lambda: is_steered(run.collector))
    run.collector._relay.kill()
    run.collector._relay.wait()
    wait_until(lambda: is_steered(run.collector))
    (run.path.parent / "stop").touch()
    assert run.wait().status == 0, run.stderr


def test_a_compiled_program_replaces_its_relay_too(mpi, wait_until, tmp_path):
    run = mpi.start(mpi.compile("nodes/barriers.c"), args=[tmp_path / "go"])
    with warnings.catch_warnings(action="ignore"):
        wait_until(lambda: run.recording.profile().filter(function="MPI_Barrier").height == 2, 60)
    run.collector._relay.kill()
    wait_until(lambda: run.recording.ranks()["state"].to_list() == ["unreachable"] * 2)
    (tmp_path / "go").touch()
    assert run.wait().status == 0
    barriers = run.recording.calls().filter(function="MPI_Barrier")
    assert barriers.group_by("rank").agg(pl.sum("repeats"))["repeats"].to_list() == [1001] * 2


def test_the_program_outlives_its_hub_and_the_recording_counts_what_it_lacks(mpi, wait_until):
    ring = Ring(mpi, wait_until)
    # Nothing of a plain run on one node listens on a network.
    for process in (ring.collector._hub, ring.collector._relay):
        assert psutil.Process(process.pid).net_connections("inet") == []
    ring.collector._hub.kill()
    ring.go_on(50)
    turns = ring.finish()
    with pytest.warns(mpiscope.IncompleteWarning, match="never closed"):
        profile = mpiscope.open(ring.run.path).profile()
    assert 0 < profile.filter(function="MPI_Sendrecv")["calls"].max() < turns
    recording = mpiscope.open(ring.run.path)
    with warnings.catch_warnings(action="ignore"):
        calls, drops = recording.calls(ranks=[0]), recording.drops().filter(rank=0, name="calls")
    assert drops["stage"].unique().to_list() == ["transport"]
    healthy = Ring(mpi, wait_until)
    in_turns = CALLS_A_TURN * healthy.finish()
    outside_turns = healthy.recording.calls(ranks=[0]).height - in_turns
    assert calls.height + drops["count"].sum() == CALLS_A_TURN * turns + outside_turns
