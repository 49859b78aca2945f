"""Telling from outside for how long a rank was suspended."""

import pytest

from mpiscope.collect.relay import rank_state
from mpiscope.collect.relay.suspension import MainThread, SuspensionMeter

MS = 10**6


@pytest.mark.parametrize(
    ("looks", "suspended"),
    [
        # The time, whether it was stopped, its CPU time and its time in MPI.
        pytest.param([(300, 1, 100, 0), (600, 1, 100, 0), (900, 0, 150, 0)], (750, 0), id="stop"),
        pytest.param([(300, 1, 100, 200), (600, 1, 100, 500)], (0, 500), id="stop in MPI"),
        pytest.param([(9000, 0, 200, 0)], (8800, 0), id="frozen with its relay"),
        pytest.param([(9000, 0, 4000, 0)], (0, 0), id="only the relay was held up"),
        pytest.param([(1000, 0, 0, 0), (2000, 0, 0, 0)], (0, 0), id="asleep"),
    ],
)
def test_suspended_time_is_what_was_not_run_around_a_stop(looks, suspended):
    meter = SuspensionMeter(0)
    for time, stopped, cpu, in_mpi in [(0, 0, 0, 0), *looks]:
        meter.look(time * MS, MainThread(bool(stopped), cpu * MS))
        meter.assign(time * MS, in_mpi * MS, 0)
    assert (meter.compute_ns / MS, meter.mpi_ns / MS) == suspended


@pytest.mark.parametrize("stopped", [False, True])
def test_a_suspension_may_begin_before_the_first_look(stopped):
    meter = SuspensionMeter(500 * MS)
    meter.look(3000 * MS, MainThread(stopped, 300 * MS))
    meter.assign(3000 * MS, 0, 0)
    assert meter.compute_ns == 2200 * MS * stopped


@pytest.fixture
def sleeping(start, monkeypatch):
    """A run, its node and a rank that uses no CPU."""
    monkeypatch.setattr(rank_state, "main_thread", lambda _: MainThread(False, 0))
    run = start()
    node = run.node()
    rank = run.rank(node)
    run.wait(1)
    return run, node, rank


def suspended_s(run):
    return run.column("activity", "suspended_compute_ns")[-1] / 1e9


def test_waiting_for_the_hub_is_no_suspension(sleeping):
    run, node, _ = sleeping
    node.link.cut = True
    run.wait(6)
    node.link.cut = False
    run.wait(4)
    assert run.column("activity", "time_ns")[-1] > (run.now - 1) * 1e9
    assert suspended_s(run) == 0


def test_the_next_relay_carries_the_sum_on(sleeping):
    run, node, rank = sleeping
    run.now += 5
    run.wait(1)
    before_s = suspended_s(run)
    assert 5 <= before_s < 5.5
    node.killed = True
    rank.join(run.node(prestarted=False))
    run.wait(3)
    assert run.column("activity", "time_ns")[-1] > (run.now - 1) * 1e9
    assert suspended_s(run) == before_s
