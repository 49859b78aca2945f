"""The relay or the hub is killed or stopped, on one node."""

import contextlib
import json
import signal
import time
import warnings
from types import SimpleNamespace

import polars as pl
import psutil
import pytest

import mpiscope
from mpiscope.control.agents import Agents
from mpiscope.protocol import relay_hub
from mpiscope.protocol.commands import Refresh

pytestmark = pytest.mark.any_mpi

RING_RECORDS = 16
CALLS_A_TURN = 3


class Ring:
    """programs/nodes/ring.py, once its first turns are in the recording."""

    def __init__(self, mpi, wait_until, **settings):
        self.run, self._wait_until = mpi.start("nodes/ring.py", **settings), wait_until
        self.collector = self.run.collector
        self.recording = self.run.recording
        wait_until((self.run.path.parent / "turn").exists)
        self.sync()

    def sync(self):
        assert self.collector.sync(60) == []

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


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def kill_relay(collector):
    """Gives a time of the run that this relay cannot have reported."""
    collector._relay.kill()
    collector._relay.wait()
    return time.monotonic_ns() - collector._origin_ns + 10**7


def wait_for_successor(run, killed_ns, wait_until):
    recording = run.recording
    wait_until(lambda: recording.ranks()["seen_ns"].min() > killed_ns, what="a new relay")


def ranks_that_obey(collector):
    return sorted(Agents(collector).send(Refresh(), timeout_s=60).results)


@pytest.fixture(scope="module")
def troubled(mpi, wait_until):
    """One job, whose relay is stopped, and then its hub. Then both are killed in turn."""
    env = {"MPISCOPE_RING_RECORDS": str(RING_RECORDS)}
    ring = Ring(mpi, wait_until, env=env, tools=["sync_sends"])
    collector, seen = ring.collector, SimpleNamespace(recording=ring.recording, gaps={}, live=[])
    with ring.run:
        # A relay that is slow to wake puts a whole ring in each batch that may be under way.
        for name, rings in (("relay", 2), ("hub", relay_hub.WINDOW + 2)):
            before = ring.recording.drops()["count"].sum()
            with stopped(getattr(collector, f"_{name}")):
                ring.go_on(rings * RING_RECORDS // CALLS_A_TURN + 2)
                readable = mpiscope.open(ring.run.path).ranks().height
            ring.sync()
            drops = ring.recording.drops()
            seen.gaps[name] = readable, drops["count"].sum() - before, set(drops["stage"])

        # What the relay reads meanwhile is neither in the recording nor any longer in the rings.
        with stopped(collector._hub):
            ring.go_on(30)
            killed_ns = kill_relay(collector)
            ring.go_on(10)
        wait_for_successor(ring.run, killed_ns, wait_until)
        for _ in range(2):
            killed = collector._hub
            killed.kill()
            ring.go_on(5)
            seen.live.append(ring.recording._snapshot().live)
            ring.sync()
            assert collector._hub is not killed
        seen.obeying = ranks_that_obey(collector)
        seen.turns = ring.finish()
    return seen


@pytest.mark.parametrize("process", ["relay", "hub"])
def test_a_stopped_process_holds_nothing_up_and_the_gap_is_counted(troubled, process):
    readable_ranks, lost, stages = troubled.gaps[process]
    assert readable_ranks == 2
    assert lost > 0
    if process == "hub":
        assert "transport" in stages


def test_a_new_relay_takes_over_from_one_that_is_killed_with_batches_under_way(troubled):
    assert troubled.obeying == [0, 1]
    assert troubled.recording.stacks()["tool"].to_list() == ["recorder", "sync_sends"] * 2
    assert troubled.recording.profile().filter(function="MPI_Bcast")["line"].null_count() == 0


def test_a_new_hub_carries_on_with_the_recording_of_one_that_is_killed(troubled):
    assert troubled.live == [True, True]
    assert troubled.recording._snapshot().manifest.closed
    assert troubled.recording.info()["exit_status"] == 0


def test_every_call_is_kept_once_or_counted(troubled):
    recording, ranks = troubled.recording, troubled.recording.ranks()
    assert ranks["state"].to_list() == ["finished"] * 2
    exchanges = recording.profile().filter(function="MPI_Sendrecv")
    assert exchanges["calls"].to_list() == [troubled.turns] * 2
    with warnings.catch_warnings(action="ignore"):
        calls = recording.calls()
    drops = recording.drops().filter(name="calls")
    for rank in ranks.iter_rows(named=True):
        kept = calls.filter(rank=rank["rank"])
        lost = drops.filter(rank=rank["rank"])["count"].sum()
        assert kept["seq"].is_unique().all()
        assert kept["repeats"].sum() + lost + rank["filtered"] == rank["made"]


IDLE = """
import os, time
from mpi4py import MPI
open("ready", "w").close()
while not os.path.exists("stop"):
    time.sleep(0.01)
"""


def test_an_agent_replaces_its_relay_and_takes_commands_from_the_new_one(mpi, wait_until):
    run = mpi.start(mpi.script(IDLE), ranks=1)
    wait_until((run.path.parent / "ready").exists)
    assert ranks_that_obey(run.collector) == [0]
    wait_for_successor(run, kill_relay(run.collector), wait_until)
    assert ranks_that_obey(run.collector) == [0]
    (run.path.parent / "stop").touch()
    assert run.wait().status == 0, run.stderr


def test_a_compiled_program_replaces_its_relay_too(mpi, wait_until, tmp_path):
    run = mpi.start(mpi.compile("nodes/barriers.c"), args=[tmp_path / "go"])
    with warnings.catch_warnings(action="ignore"):
        wait_until(lambda: run.recording.profile().filter(function="MPI_Barrier").height == 2, 60)
    kill_relay(run.collector)
    (tmp_path / "go").touch()
    assert run.wait().status == 0
    barriers = run.recording.calls().filter(function="MPI_Barrier")
    assert barriers.group_by("rank").agg(pl.sum("repeats"))["repeats"].to_list() == [1001] * 2


def test_the_program_outlives_its_last_hub_and_the_recording_counts_what_it_lacks(
    mpi, wait_until, troubled
):
    ring = Ring(mpi, wait_until)
    # Nothing of a plain run on one node listens on a network.
    for process in (ring.collector._hub, ring.collector._relay):
        assert psutil.Process(process.pid).net_connections("inet") == []
    ring.collector._supervisor.kill()
    ring.go_on(10)
    turns = ring.finish()
    with pytest.warns(mpiscope.IncompleteWarning, match="never closed"):
        profile = mpiscope.open(ring.run.path).profile()
    assert 0 < profile.filter(function="MPI_Sendrecv")["calls"].max() < turns
    recording = mpiscope.open(ring.run.path)
    with warnings.catch_warnings(action="ignore"):
        calls, drops = recording.calls(ranks=[0]), recording.drops().filter(rank=0, name="calls")
    assert drops["stage"].unique().to_list() == ["transport"]
    # The calls before and after the turns are the same in each run of the program.
    other = troubled.recording.ranks().row(0, named=True)
    outside_turns = other["made"] - other["filtered"] - CALLS_A_TURN * troubled.turns
    assert calls.height + drops["count"].sum() == CALLS_A_TURN * turns + outside_turns
