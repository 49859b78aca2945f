"""Advice about time and amounts, on rows that are written out here."""

import polars as pl
import pytest

from mpiscope.analysis.advice.imbalance import imbalance
from mpiscope.analysis.advice.pickling import pickled_hot_paths
from mpiscope.collect.sources import library_at

from .jobs import Job, ns


def made(job, rank, function, last_s, total_s, calls=1, size=0):
    times = {"after_ns": 0, "last_ns": ns(last_s), "total_ns": ns(total_s)}
    amounts = {"calls": calls, "sent_bytes": size, "received_bytes": 0}
    job[rank].add("totals", **job.number(function, 1), **times, **amounts)


def sampled(job, rank, time_s, mpi_s, suspended_compute_s=0, suspended_mpi_s=0):
    job[rank].add(
        "activity",
        time_ns=ns(time_s),
        calls=1,
        mpi_ns=ns(mpi_s),
        suspended_compute_ns=ns(suspended_compute_s),
        suspended_mpi_ns=ns(suspended_mpi_s),
    )


def imbalances(job):
    with job.snapshot(20) as snapshot:
        return [finding.message for finding in imbalance(snapshot)]


@pytest.mark.parametrize(("ready_s", "computed"), [(None, "3.5 s"), (1.5, "3 s")])
def test_start_up_ends_with_initializing_although_its_line_goes_on(ready_s, computed):
    job = Job(2)
    for rank, waited_s in enumerate([3, 0]):
        made(job, rank, "Init", 0, 1)
        made(job, rank, "Barrier", 4.5 - waited_s, waited_s)
        sampled(job, rank, 4.5, 1 + waited_s)
        job[rank].has(ready_ns=ready_s and ns(ready_s))
    [message] = imbalances(job)
    assert message.startswith(f"Rank 1 computed for {computed},")


@pytest.mark.parametrize("work_s", [0, 2])
def test_suspended_time_is_neither_computing_nor_waiting(work_s):
    job = Job(2)
    for rank, waited_s in enumerate([10 + work_s, 0]):
        made(job, rank, "Init", 0, 1)
        made(job, rank, "Barrier", 2, waited_s)
        sampled(job, rank, 12 + work_s, 1 + waited_s, 10 * rank, 10 * (1 - rank))
    expected = "Rank 1 computed for 3 s, against a median of 1 s. Meanwhile the others typically "
    found = [message.partition(" in MPI")[0] for message in imbalances(job)]
    assert found == [expected + "spent 2 s"] * bool(work_s)


@pytest.mark.parametrize(
    ("function", "calls", "size", "mpi_s", "compute_s", "library", "is_hot"),
    [
        pytest.param("Send", 5000, 80_000, 0.001, 0.01, None, False, id="a millisecond"),
        pytest.param("Send", 1, 8_000_000, 0.3, 0.01, None, False, id="waiting"),
        pytest.param("Send", 2000, 160_000_000, 0.05, 3, None, True, id="many bytes"),
        pytest.param("Send", 2000, 160_000_000, 500, 3, None, True, id="many bytes and waiting"),
        pytest.param("Send", 200_000, 2_000_000, 0.05, 3, None, True, id="many calls"),
        pytest.param("Send", 200_000, 2_000_000, 0.05, 3600, None, False, id="few for an hour"),
        pytest.param("Send", 200_000, 2_000_000, 0.05, 3, "petsc4py", False, id="a library's"),
        pytest.param("Allreduce", 200_000, 2_000_000, 0.05, 3, None, False, id="not pickled"),
    ],
)
def test_pickling_is_judged_by_its_amount(
    monkeypatch, function, calls, size, mpi_s, compute_s, library, is_hot
):
    job = Job(1)
    made(job, 0, function, 1, mpi_s, calls, size)
    sampled(job, 0, 0, 0)
    sampled(job, 0, compute_s + mpi_s, mpi_s)
    with job.snapshot() as snapshot:
        table, columns = snapshot.table, {"code": "comm.send(x, 1)", "library": library}
        sites = table("sites").with_columns(**{k: pl.lit(v, pl.String) for k, v in columns.items()})
        monkeypatch.setattr(snapshot, "table", lambda n: sites if n == "sites" else table(n))
        found = [finding.message for finding in pickled_hot_paths(snapshot)]
    assert [f" in {calls:,} MPI calls on rank 0. " in each for each in found] == [True] * is_hot


@pytest.mark.parametrize(
    ("path", "library"),
    [
        ("/env/lib/python3.11/site-packages/solver/core.py", "solver"),
        ("/usr/lib/python3/dist-packages/solver.py", "solver"),
        ("/env/lib/python3.11/site-packages/h5py.libs/libhdf5-1a2b.so.310", "h5py"),
        ("/env/lib/libpetsc.so.3.22", "libpetsc"),
        ("/env/lib/python3.11/site-packages/mpi4py/MPI.mpich.cpython-311.so", None),
        ("/env/lib/python3.11/site-packages/mpi4py/util/pkl5.py", None),
        ("/usr/lib/libffi.so.8", None),
        ("", None),
    ],
)
def test_a_library_is_named_unless_it_only_passes_calls_on(path, library):
    assert library_at(path) == library
