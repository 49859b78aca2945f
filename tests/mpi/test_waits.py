"""Injected delays come back with their kind and cause; advice and comparisons have evidence."""

import json
import os
import subprocess
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.analysis.waits import accumulator
from mpiscope.recording.snapshot import Snapshot

DELAY_S = 0.02
CASES = [
    "late_sender",
    "late_sender in lowercase",
    "late_sender in a probe",
    "late_sender in Waitall",
    "late_sender in Sendrecv",
    "late_receiver",
    "late_receiver in Wait",
    "wait_at_collective",
    "wait_at_collective in Wait",
    "late_root",
    "early_root",
    "no_progress",
]
pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")


@pytest.fixture(scope="module")
def delays(mpi):
    run = mpi.watch("diagnosis/delays.py", args=[DELAY_S], timeout_s=300)
    assert run.status == 0, run.stderr
    return run.recording, json.loads(run.stdout)


@pytest.mark.parametrize("case", CASES)
def test_a_delay_comes_back_with_its_kind_and_cause(mpi, delays, case):
    delayed, results = delays
    if mpi.vendor == "Intel MPI" and not results[case]["blocked"]:
        pytest.skip("Intel MPI buffers this message, so nobody waits")
    table, calls = delayed.waits(region=case, ranks=0), delayed.calls(region=case)
    top = table.row(0, named=True)
    assert (top["kind"], top["caused_by"]) == (case.split()[0], 1)
    assert top["file"].endswith("delays.py")
    # It lasts from the start of a call on rank 0 to that of one on rank 1.
    early, late = (calls.filter(rank=rank)["start_ns"] for rank in (0, 1))
    assert top["wait_ns"] in {until - since for since in early for until in late}
    in_mpi_ns = calls.filter(rank=0).select((pl.col("end_ns") - pl.col("start_ns")).sum()).item()
    assert DELAY_S * 1e9 <= top["wait_ns"] <= table["wait_ns"].sum() <= in_mpi_ns


def test_an_eager_send_does_not_wait_for_its_receiver(delays):
    assert delays[0].waits(region="nothing for an eager send", ranks=0).is_empty()


@pytest.mark.any_mpi
def test_waits_are_the_same_however_the_stream_arrives(delays, monkeypatch):
    delayed = delays[0]
    whole = delayed.waits()
    records = delayed._snapshot().records()
    span = {"start_ns": delayed.regions().filter(name="wait_at_collective")["start_ns"].min()}
    later = delayed.waits(**span)
    assert 0 < later["wait_ns"].sum() < whole["wait_ns"].sum()
    # One rank's records all come first, a few at a time, and old waits are soon summed.
    pieces = records.sort("rank", maintain_order=True).with_columns(
        piece=pl.col("seq") // 7 + pl.col("rank") * 1000
    )
    batches = pieces.partition_by("piece", include_key=False)
    monkeypatch.setattr(Snapshot, "records_after", lambda _, version: [] if version else batches)
    monkeypatch.setattr(accumulator, "_BATCH_ROWS", 1)
    assert_frame_equal(mpiscope.open(delayed.path).waits(), whole)
    monkeypatch.setattr(accumulator, "_MOST_SPANS", 8)
    folding = mpiscope.open(delayed.path)
    assert_frame_equal(folding.waits(), whole)
    assert_frame_equal(folding.waits(**span), later)


CARELESS = """
import os, time
from mpi4py import MPI
comm, began = MPI.COMM_WORLD, time.monotonic()
for _ in range(200):
    comm.sendrecv("[bold]x[/]" * 200_000, comm.rank, source=comm.rank)
    comm.Sendrecv_replace(bytearray(1 << 19), comm.rank, source=comm.rank)
if comm.rank == 0:
    forgotten = comm.Irecv(bytearray(1), 1, tag=7)
    try:
        comm.irecv(source=1).wait()
    except MPI.Exception:
        pass
else:
    comm.send(bytes(40_000), 0)
while not os.path.exists("seen"):
    time.sleep(0.02)
# Far longer than all else has taken either rank, however busy the machine is.
took_s = memoryview(bytearray(8)).cast("d")
took_s[0] = time.monotonic() - began
comm.Allreduce(MPI.IN_PLACE, took_s, MPI.MAX)
time.sleep(comm.rank * (1.5 + 3 * took_s[0]))
comm.Barrier()
"""


# Open MPI's single copy writes past a buffer that is too small, watched or not.
NO_OVERRUN = {"OMPI_MCA_smsc": "^cma", "OMPI_MCA_btl_vader_single_copy_mechanism": "none"}


def test_advice_names_its_evidence(mpi, wait_until):
    core = min(os.sched_getaffinity(0))
    script = mpi.script(CARELESS)
    job = mpi.start(["taskset", "-c", core, sys.executable, script], env=NO_OVERRUN)
    run = job.recording
    # A rank's cores are read only while it lives.
    wait_until(lambda: run.ranks()["cpus"].count() == 2)
    (job.path.parent / "seen").touch()
    assert job.wait(300).status == 0, job.stderr
    advice = {finding.kind: finding for finding in run.diagnose()}
    assert not any(finding.certain for finding in advice.values())
    assert {kind: (f.culprits, [site.line for site in f.sites]) for kind, f in advice.items()} == {
        "pickled_hot_path": ((0, 1), [6]),
        "leaked_request": ((0,), [9]),
        "truncated_receive": ((0,), [11, 15]),
        "imbalance": ((1,), [22, 23]),
        "oversubscribed": ((0, 1), []),
    }
    assert "32,768 bytes, but rank 1 sent 40,018 bytes" in advice["truncated_receive"].message
    assert "irecv holds only 32 KiB" in advice["truncated_receive"].message
    text = report(run.path)
    assert all(finding.message in text for finding in advice.values())
    assert '"[bold]x[/]"' in text
    assert "Nothing was dropped." in text


PARTS = ("compute_ns", "wait_ns", "other_mpi_ns")
SOLVER = """
import time
from mpi4py import MPI
comm = MPI.COMM_WORLD{edit}
comm.Barrier()
for _ in range(5):
    time.sleep({work} * comm.rank)
    comm.Allreduce(MPI.IN_PLACE, bytearray(8), MPI.BOR)
comm.Barrier()
"""


def report(*arguments):
    command = [sys.executable, "-m", "mpiscope", "report", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def allreduce_times(run):
    """Each of the two ranks' time on the way to its Allreduces, waiting in them, and the rest."""
    start, end = pl.col("start_ns"), pl.col("end_ns")
    wait = start.max().over("turn") - start
    return (
        run.calls()
        .with_columns(compute_ns=start - end.shift().over("rank"))
        .filter(function="MPI_Allreduce")
        .with_columns(turn=pl.int_range(pl.len()).over("rank"))
        .with_columns(wait_ns=wait, other_mpi_ns=end - start - wait)
        .group_by("rank")
        .agg(pl.sum(*PARTS))
        .sort("rank")
    )


@pytest.mark.any_mpi
def test_two_runs_are_compared_by_their_code(mpi):
    cvar = "coll_tuned_priority" if mpi.vendor == "Open MPI" else "MPIR_CVAR_BCAST_MIN_PROCS"
    before = mpi.record(mpi.script(SOLVER.format(edit="", work=0)))
    edit = "\n\ncomm.Bcast(bytearray(1))"
    after = mpi.record(mpi.script(SOLVER.format(edit=edit, work=0.1), "new.py"), cvars={cvar: 29})
    # Only these two can come from the machine rather than the program.
    assert {finding.kind for finding in before.diagnose()} <= {"oversubscribed", "imbalance"}

    compared = mpiscope.compare(before, after.path)
    changes_ns = compared.lines["change_ns"].abs()
    assert changes_ns.is_sorted(descending=True)
    loop = compared.lines.row(by_predicate=pl.col("line") == 10, named=True)
    assert (loop["before_line"], loop["before_calls"], loop["after_calls"]) == (8, 10, 10)
    # Rank 1 computes for 0.5 s more, but the machine has its say too: the calls' times decide.
    old, new = allreduce_times(before), allreduce_times(after)
    assert new["compute_ns"][1] >= 0.49e9
    for part in PARTS[1:]:
        change_ns = new[part].mean() - old[part].mean()
        assert loop[part] == pytest.approx(change_ns, abs=1e-3 * loop["after_ns"])
    sleep = compared.lines.row(by_predicate=pl.col("line") == 9, named=True)
    assert sleep["compute_ns"] > abs(loop["compute_ns"])
    assert loop["change_ns"] == sum(loop[part] for part in PARTS)
    numbered = compared.lines.filter(pl.col("after_calls") > 0, pl.col("line") > 3).sort("line")
    assert numbered.select("before_line", "line").rows() == [(None, 6), (5, 7), (8, 10), (9, 11)]
    changed = {change.split(":")[0] for change in compared.changes}
    # MPI_Init visits each core, and may be the last that is seen of a short run.
    if before.ranks()["cpus"].to_list() != after.ranks()["cpus"].to_list():
        changed.discard("placement")
    assert changed == {f"cvar {cvar}"}

    summary = json.loads(report(after.path, "--against", before.path, "--json"))
    assert loop in summary["against"]["lines"]
    [waited] = (row for row in summary["waits"] if row["line"] == 10)
    assert waited["caused_by"] == new["wait_ns"].arg_min()
    # A rank of so short a run may end before its memory is sampled.
    gaps = [gap for gap in summary["incomplete"] if not gap.startswith("No sample of the memory")]
    assert (summary["losses"], gaps) == ([], [])
    assert "new.py, line 6 (new)" in report(after.path, "--against", before.path)
