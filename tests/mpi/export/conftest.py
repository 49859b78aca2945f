"""Recordings to export: a real run, the released fixture, and ones that are written by hand."""

import os
import tarfile
from pathlib import Path

import polars as pl
import pytest
from rich.progress import Progress

import mpiscope
from mpiscope.analysis.query.paths import with_frames
from mpiscope.export.formats import Format
from mpiscope.export.trace import Trace
from mpiscope.recording.codes import Flag, Op
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

FUNCTIONS = {Op.SEND: "MPI_Send", Op.RECEIVE: "MPI_Recv", Op.COLLECTIVE: "MPI_Barrier"}


@pytest.fixture(scope="session")
def every_operation(mpi, wait_until, tmp_path_factory):
    """Its ranks rest until each has a sample of its memory, and one of its stack in `rest`."""
    stop = tmp_path_factory.mktemp("rest") / "stop"

    def is_sampled():
        snapshot = Reader(run.path).snapshot()
        # The path of a sleeping thread goes on into the C library.
        functions = pl.col("frames").list.eval(pl.element().struct.field("function"))
        stacks = with_frames(snapshot, snapshot.table("stack_samples"))
        stacks = stacks.filter(functions.list.contains("rest"))
        return stacks["rank"].n_unique() == snapshot.table("memory")["rank"].n_unique() == 3

    with mpi.start("every_operation.py", ranks=3, args=[stop]) as run:
        wait_until(is_sampled, what="samples of every rank")
        stop.touch()
        assert run.wait().status == 0, run.stderr
    return run.recording


@pytest.fixture(scope="session")
def format_1(tmp_path_factory):
    """It lost calls, and was caught while it hung."""
    path = tmp_path_factory.mktemp("format-1")
    with tarfile.open(Path(__file__).parents[2] / "fixtures" / "format-1.tar.xz") as archive:
        for member in archive:
            (path / member.name).write_bytes(archive.extractfile(member).read())
    os.utime(path / "manifest.json", (0, 0))
    return mpiscope.open(path)


@pytest.fixture
def recording_of(tmp_path):
    """`recording_of(table=rows, ...)` writes one. By default a row is of the first rank 0."""

    def write(**tables):
        path = tmp_path / "by-hand"
        path.mkdir()
        writer = Writer(path, {"size": 2}, budget_bytes=2**22)
        for name, rows in tables.items():
            give = writer.replace if TABLES[name].latest else writer.append
            rows = [{"generation": 0, "rank": 0} | row for row in rows]
            give(name, pl.from_dicts(rows, TABLES[name].columns))
        writer.close(10**9)
        return mpiscope.open(path)

    return write


@pytest.fixture
def restarted(recording_of):
    """In each of two generations, rank 0 sends 1, 2 and 3 bytes, with a barrier after each. In the
    second, the first send and the first barrier of rank 0 were lost."""
    records = []
    for generation in (0, 1):
        for rank, op in enumerate((Op.SEND, Op.RECEIVE)):
            for seq in range(2 if (generation, rank) == (1, 0) else 0, 6):
                size, start_ns = seq // 2 + 1, 1000 * generation + 10 * seq + rank
                row = {"generation": generation, "rank": rank, "thread": 0, "seq": seq, "site": 0}
                row |= {"start_ns": start_ns, "end_ns": start_ns + 5, "repeats": 1, "error": 0}
                row |= {"flags": Flag.POSTS | Flag.COMPLETES, "comm": generation + 1}
                row |= {"ordinal": size, "sent_bytes": 0, "received_bytes": 0, "outside_ns": 0}
                row |= {"op": Op.COLLECTIVE, "function": Op.COLLECTIVE, "context": 0}
                if seq % 2 == 0:
                    row |= {"op": op, "function": op, "peer": 1 - rank, "tag": 0}
                    row["received_bytes" if rank else "sent_bytes"] = size
                records.append(row)
    lost = {"stage": "ring", "name": "calls", "count": 2, "start_ns": 1000, "end_ns": 1020}
    return recording_of(
        records=records,
        functions=[{"function": op, "name": name} for op, name in FUNCTIONS.items()],
        communicators=[
            {"generation": each, "comm": each + 1, "members": [0, 1], "verified": True}
            for each in (0, 1)
        ],
        drops=[{"generation": 1, **lost}],
    )


@pytest.fixture(scope="session")
def otf2(missing):
    try:
        import otf2
    except ModuleNotFoundError:
        missing("no package otf2; install the extra mpiscope[otf2]")
    return otf2


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """`export(recording, "csv")` gives the path that it wrote, and the reasons for its gaps."""

    def run(recording, kind, path=None):
        path = path or tmp_path_factory.mktemp("export") / "out"
        trace = Trace(Reader(recording.path).snapshot(), Progress(disable=True))
        Format(kind).writer().write(trace, path)
        return path, trace.gaps()

    return run
