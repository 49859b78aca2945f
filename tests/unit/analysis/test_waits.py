"""Waits in loops of polls and in collectives, on records that are written out here in ms."""

import polars as pl
import pytest

from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.analysis.waits import accumulator, wait_times
from mpiscope.dashboard.page.static_view import StaticView
from mpiscope.recording.codes import Flag, Op
from mpiscope.recording.snapshot import Snapshot

from .jobs import WORLD, Job

MS = 10**6
POSTS, COMPLETES = int(Flag.POSTS), int(Flag.COMPLETES)


class Stream(Job):
    def __init__(self, size):
        super().__init__(size)
        self._made = [0] * size

    def call(self, rank, function, start, end, repeats=1, outside=0, **operation):
        row = {"op": 0, "flags": 0, "comm": WORLD, "context": 0} | operation
        times = {"start_ns": start * MS, "end_ns": end * MS, "outside_ns": outside * MS}
        place = self.number(function, 1)
        self[rank].add(
            "records", thread=0, seq=self._made[rank], repeats=repeats, **place, **times, **row
        )
        self._made[rank] += repeats

    def collective(self, function, times, comm=WORLD, root=None):
        operation = {"op": int(Op.COLLECTIVE), "flags": POSTS | COMPLETES, "ordinal": 1}
        for rank, (start, end) in enumerate(times):
            self.call(rank, function, start, end, comm=comm, peer=root, **operation)

    def waits(self):
        with self.snapshot() as snapshot:
            table, gaps = wait_times.waits(snapshot)
        found = table.select("rank", "kind", "caused_by", pl.col("wait_ns") // MS)
        return sorted(found.rows()), gaps


def polling(repeats, outside, cpu_share=1, last="Test", pause=0):
    """Rank 0 polls on two lines from 100 to 1,100 for a message that is sent at 1,090."""
    job, message = Stream(2), {"tag": 0, "ordinal": 1}
    receive = message | {"op": int(Op.RECEIVE), "peer": 1, "request": 1}
    job.call(0, "Irecv", 99, 100, flags=POSTS, **receive)
    job.call(0, "Test", 100, 600, repeats, outside // 2, flags=int(Flag.POLL))
    job.call(0, "Iprobe", 600, 1100, repeats, outside // 2, flags=int(Flag.POLL))
    job.call(0, last, 1100 + pause, 1101 + pause, flags=COMPLETES, **receive)
    job.call(1, "Send", 1090, 1091, op=int(Op.SEND), flags=POSTS | COMPLETES, peer=0, **message)
    # Before and after the loop it computes.
    for time, cpu in [(50, 50), (400, 100 + 300 * cpu_share), (750, 100 + 650 * cpu_share)]:
        job[0].add("activity", time_ns=time * MS, cpu_ns=int(cpu * MS), calls=1, mpi_ns=0)
    job[0].add("activity", time_ns=1500 * MS, cpu_ns=1500 * MS, calls=1, mpi_ns=0)
    return job


@pytest.mark.parametrize(
    ("loop", "waits"),
    [
        pytest.param((10**6, 700), True, id="spinning"),
        pytest.param((100, 200), True, id="yielding inside the polls"),
        pytest.param((100, 998, 0.02), True, id="sleeping"),
        pytest.param((10**6, 700, 1, "Wait"), True, id="spinning and then blocking"),
        pytest.param((25_000, 900, 0.4), True, id="spinning on a shared core"),
        pytest.param((25_000, 900), False, id="working a little"),
        pytest.param((100, 998), False, id="working"),
        pytest.param((10**6, 700, 1, "Wait", 50), False, id="giving up"),
    ],
)
@pytest.mark.parametrize("row_by_row", [False, True])
def test_a_loop_that_only_polls_waits_and_any_other_is_named(monkeypatch, loop, waits, row_by_row):
    if row_by_row:
        whole = Snapshot.records_after
        monkeypatch.setattr(accumulator, "_BATCH_ROWS", 1)
        monkeypatch.setattr(
            Snapshot, "records_after", lambda *given: pl.concat(whole(*given)).iter_slices(1)
        )
    found, gaps = polling(*loop).waits()
    assert found == [(0, "late_sender", 1, 990)] * waits
    assert [gap.startswith("Rank 0 spent up to 1") for gap in gaps] == [True] * (not waits)


def test_the_view_does_not_say_that_nothing_waited_if_something_was_left_out():
    with polling(100, 998).snapshot() as snapshot:
        page = StaticView(snapshot, "waits", EVERYTHING)._repr_html_()
    assert "waited for a rank" not in page
    assert "in loops of polls that are not counted" in page


def test_a_scan_waits_for_the_ranks_before_it_in_its_communicator():
    job = Stream(4)
    reversed_comm = job.comm([3, 2, 1, 0])
    job.collective("Scan", [(505, 520), (0, 510), (500, 501), (0, 1)], reversed_comm)
    assert job.waits() == ([(1, "wait_at_collective", 2, 500)], ())


def test_a_root_that_is_held_waits_for_the_rank_that_releases_it():
    job = Stream(3)
    job.collective("Bcast", [(0, 510), (1, 5), (500, 510)], root=0)
    assert job.waits() == ([(0, "wait_at_collective", 2, 500)], ())


def test_a_neighborhood_collective_blames_only_neighbors():
    job = Stream(4)
    edges = [(a, b) for a in range(4) for b in range(4) if abs(a - b) <= 1]
    ranks, neighbors = map(list, zip(*edges, strict=True))
    row = job.comm(range(4), edge_ranks=ranks, edge_neighbors=neighbors)
    job.collective("Neighbor_alltoall", [(500, 510), (0, 510), (0, 510), (505, 510)], row)
    expected = [(1, "wait_at_collective", 0, 500), (2, "wait_at_collective", 3, 505)]
    assert job.waits() == (expected, ())


def test_a_recording_without_neighbors_says_so():
    job = Stream(2)
    job.collective("Neighbor_alltoall", [(500, 510), (0, 510)])
    found, [gap] = job.waits()
    assert (found, gap.startswith("2 operations could not be matched")) == ([], True)
