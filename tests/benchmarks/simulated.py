"""A simulated job, for sizes that one machine cannot run. No MPI is involved.

Its ranks form a ring. In each step they compute, post two receives and two sends, wait for the
four, and join an Allreduce. Every seventh rank computes for longer. The job can end in a hang, in
which each rank receives from the next.

    python simulated.py DIRECTORY RANKS [--hang]
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from mpiscope.probe import files
from mpiscope.recording import directory
from mpiscope.recording.schema import TABLES, Flag, Op
from mpiscope.recording.writer import Writer

CALLS_A_STEP = 6
RECORDS_A_STEP = 9
RANKS_A_NODE = 64
LINES = {
    "MPI_Irecv": "requests += [comm.Irecv(halo[side], peer[side]) for side in sides]",
    "MPI_Isend": "requests += [comm.Isend(edge[side], peer[side]) for side in sides]",
    "MPI_Waitall": "MPI.Request.Waitall(requests)",
    "MPI_Allreduce": "comm.Allreduce(MPI.IN_PLACE, residual)",
    "MPI_Recv": "comm.Recv(token, (rank + 1) % size, tag=7)",
}
_NUMBERS = {each.name: each.function for each in files.functions() if each.symbol == each.name}
_SITES = {name: site for site, name in enumerate(LINES, 1)}
_HALO_BYTES = 8192
_CVARS = 1000
_POSTS, _COMPLETES = int(Flag.POSTS), int(Flag.COMPLETES)
# A step's rows: function, call, repeats, op, flags, side, request, bytes sent and received.
_STEP = [
    ("MPI_Irecv", 0, 1, Op.RECEIVE, _POSTS, -1, 1, 0, 0),
    ("MPI_Irecv", 1, 1, Op.RECEIVE, _POSTS, 1, 2, 0, 0),
    ("MPI_Isend", 2, 1, Op.SEND, _POSTS, -1, 3, _HALO_BYTES, 0),
    ("MPI_Isend", 3, 1, Op.SEND, _POSTS, 1, 4, _HALO_BYTES, 0),
    ("MPI_Waitall", 4, 0, Op.RECEIVE, _COMPLETES, -1, 1, 0, _HALO_BYTES),
    ("MPI_Waitall", 4, 0, Op.RECEIVE, _COMPLETES, 1, 2, 0, _HALO_BYTES),
    ("MPI_Waitall", 4, 0, Op.SEND, _COMPLETES, -1, 3, 0, 0),
    ("MPI_Waitall", 4, 1, Op.SEND, _COMPLETES, 1, 4, 0, 2 * _HALO_BYTES),
    ("MPI_Allreduce", 5, 1, Op.COLLECTIVE, _POSTS | _COMPLETES, 0, 0, 8, 8),
]


def frame(table, shape=(), **columns):
    """Rows of a table from values that broadcast to `shape`. Columns left out are null."""
    schema, count = TABLES[table].columns, int(np.prod(shape))

    def series(name):
        value = columns.get(name, 0 if name in ("generation", "thread") else None)
        if isinstance(value, pl.Series):
            return value.alias(name).cast(schema[name])
        if not isinstance(value, np.ndarray):
            return pl.Series(name, [value], schema[name]).new_from_index(0, count)
        narrow = pl.Series(value.ravel()).cast(schema[name]).to_numpy().reshape(value.shape)
        return pl.Series(name, np.broadcast_to(narrow, shape).ravel())

    return pl.DataFrame([series(name) for name in schema])


def _noise(rank, step, salt):
    """In [0, 1), and the same whichever node asks."""
    mixed = (rank * 2_654_435_761 + step * 40_503 + salt * 977).astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(11)) / 2.0**53


@dataclass(frozen=True)
class Job:
    size: int
    # A round is what a relay reads at a time.
    steps_a_round: int
    round_ns: int

    @property
    def info(self):
        return {"size": self.size, "mpi": "Simulated ranks", "command": ["simulated"]}

    @property
    def calls_a_round(self):
        return self.size * self.steps_a_round * CALLS_A_STEP

    def definitions(self):
        plain = [each._asdict() for each in files.functions() if each.symbol == each.name]
        numbers = np.arange(1, len(LINES) + 1)
        code = pl.Series(LINES.values())
        return {
            "functions": pl.from_dicts(plain, schema=TABLES["functions"].columns),
            "sites": frame(
                "sites", numbers.shape, site=numbers, file="simulated.py", line=numbers + 10,
                caller="step", code=code,
            ),
            "communicators": frame(
                "communicators", comm=1, name="MPI_COMM_WORLD", members=list(range(self.size)),
                verified=True, key=1,
            ),
        }  # fmt: skip


class Ranks:
    """Some of a job's ranks. `work` and `hang` give the rows of their next round, by table."""

    def __init__(self, job, numbers, start_ns=0):
        self._job = job
        self._rank = np.array(numbers)
        self._steps, self.now_ns = 0, start_ns
        self._mpi_ns = np.zeros(len(self._rank), np.int64)
        self._last_ns = np.full((len(self._rank), 4), -1)
        self._longest_ns = np.zeros((len(self._rank), 4), np.int64)
        self._stuck_ns = None

    def _times(self):
        """When each call starts and ends, by rank, step and call."""
        job = self._job
        rank, step = self._rank[:, None], self._steps + np.arange(job.steps_a_round)
        period_ns = job.round_ns // job.steps_a_round
        began = self.now_ns + (step - self._steps) * period_ns
        post_ns = min(period_ns // 100, 3000)

        def computed(shift):
            who = (rank + shift) % job.size
            return began + period_ns * (0.4 + 0.15 * _noise(who, step, 0) + 0.2 * (who % 7 == 3))

        own = computed(0)
        received = np.maximum(own, np.maximum(computed(-1), computed(1))) + 6 * post_ns
        starts = [own + call * post_ns for call in range(5)] + [received + post_ns]
        ends = [start + post_ns * (0.3 + 0.3 * _noise(rank, step, 1)) for start in starts[:4]]
        ends += [received, began + period_ns * 0.9 + post_ns * _noise(rank, step, 2)]
        return (np.stack(each, axis=2).astype(np.int64) for each in (starts, ends))

    def _records(self, starts, ends, streamed):
        starts, ends, ranks = starts[streamed], ends[streamed], self._rank[streamed]
        names, *numbers = zip(*_STEP, strict=True)
        call, repeats, op, flags, side, request, sent, received = map(np.array, numbers)
        rank = ranks[:, None, None]
        step = self._steps + np.arange(self._job.steps_a_round)[:, None]
        rows = frame(
            "records", (len(ranks), len(step), len(_STEP)), rank=rank,
            seq=step * CALLS_A_STEP + call, function=np.array([_NUMBERS[name] for name in names]),
            site=np.array([_SITES[name] for name in names]), context=0,
            start_ns=starts[:, :, call], end_ns=ends[:, :, call], repeats=repeats, op=op,
            flags=flags, comm=1, peer=(rank + side) % self._job.size,
            tag=(side > 0) ^ (op == Op.RECEIVE), ordinal=step + 1, request=step * 4 + request,
            sent_bytes=sent, received_bytes=received,
            capacity_bytes=(op == Op.RECEIVE) * _HALO_BYTES, outside_ns=0, error=0,
        )  # fmt: skip
        has_peer = pl.col("op") != int(Op.COLLECTIVE)
        return rows.with_columns(pl.when(has_peer).then(pl.col("peer", "tag", "request")))

    def _sums(self, starts, ends):
        steps, rank = self._job.steps_a_round, self._rank[:, None]
        lengths = ends - starts
        lines = [slice(0, 2), slice(2, 4), slice(4, 5), slice(5, 6)]
        total_ns = np.stack([lengths[:, :, line].sum(axis=(1, 2)) for line in lines], axis=1)
        longest_ns = np.stack([lengths[:, :, line].max(axis=(1, 2)) for line in lines], axis=1)
        after_ns, last_ns = self._last_ns, starts[:, -1, [1, 3, 4, 5]]
        record = pl.Series(longest_ns.ravel()).set(
            pl.Series((longest_ns <= self._longest_ns).ravel()), None
        )
        self._last_ns, self._longest_ns = last_ns, np.maximum(self._longest_ns, longest_ns)
        self._mpi_ns = self._mpi_ns + total_ns.sum(axis=1)
        totals = frame(
            "totals", last_ns.shape, rank=rank, site=np.arange(1, 5), context=0,
            function=np.array([_NUMBERS[name] for name in list(LINES)[:4]]), after_ns=after_ns,
            last_ns=last_ns, calls=np.array([2, 2, 1, 1]) * steps, total_ns=total_ns, max_ns=record,
            sent_bytes=np.array([0, 2 * _HALO_BYTES, 0, 8]) * steps,
            received_bytes=np.array([0, 0, 2 * _HALO_BYTES, 8]) * steps,
        )  # fmt: skip
        sent_ns = starts[:, -1, 2:4]
        traffic = frame(
            "traffic", sent_ns.shape, rank=rank, peer=(rank + np.array([-1, 1])) % self._job.size,
            size_class=_HALO_BYTES.bit_length(), context=0, after_ns=after_ns[:, 1:2],
            last_ns=sent_ns, messages=steps, bytes=steps * _HALO_BYTES,
        )  # fmt: skip
        return {"totals": totals, "traffic": traffic}

    def _sample(self):
        return frame(
            "activity", self._rank.shape, rank=self._rank, time_ns=self.now_ns,
            calls=self._steps * CALLS_A_STEP, mpi_ns=self._mpi_ns, idle_ns=0, cpu_ns=self.now_ns,
        )  # fmt: skip

    def _present(self, function, since_ns, **call):
        shape, made, stuck = self._rank.shape, self._steps * CALLS_A_STEP, bool(call)
        where = {"rank": self._rank, "function": _NUMBERS[function], "site": _SITES[function]}
        ranks = frame(
            "ranks", shape, **where, pid=1000 + self._rank, cpu_ns=self.now_ns,
            host="simulated-" + pl.Series(self._rank // RANKS_A_NODE).cast(pl.String),
            cpus=pl.Series(self._rank[:, None] % RANKS_A_NODE).arr.to_list(),
            state="in_mpi" if stuck else "computing", since_ns=since_ns, mpi_ns=self._mpi_ns,
            first_seen_ns=0, seen_ns=self.now_ns, late=False, thread_level="single", agent=True,
            made=made + stuck, kept=made, filtered=0, dropped=0, in_flight=int(stuck),
        )  # fmt: skip
        threads = frame(
            "threads", shape, **where, **call, tid=1000 + self._rank, alive=True, progress=made,
            start_ns=since_ns if stuck else None, last_end_ns=since_ns, polls=0, polled_ns=0,
        )  # fmt: skip
        stacks = frame(
            "stacks", shape, rank=self._rank, position=0, tool="recorder", kind="recorder",
            enabled=True, calls=made + stuck, origin="always first", added_ns=0, passed_by=0,
            errors=0,
        )  # fmt: skip
        return {"ranks": ranks, "threads": threads, "stacks": stacks}

    def readings(self):
        """What agents report once: about as many cvars as Open MPI has, and two process sets."""
        rank, count = self._rank[:, None], len(self._rank)
        names = pl.Series([f"simulated_cvar_{number}" for number in range(_CVARS)])
        sets = pl.Series([list(range(self._job.size)), *([each] for each in self._rank)])
        which = np.stack([np.zeros(count, int), np.arange(1, count + 1)], axis=1).ravel()
        return {
            "catalog": frame(
                "catalog", names.shape, kind="cvar", name=names, datatype="int", binding="none",
                scope="local", provider="mpich", description="It sets nothing. " * 8,
            ),
            "cvars": frame(
                "cvars", (count, _CVARS), rank=rank, time_ns=self.now_ns, value="0",
                name=pl.concat([names] * count),
            ),
            "psets": frame(
                "psets", (count, 2), rank=rank, size=np.array([self._job.size, 1]),
                name=pl.Series(["mpi://WORLD", "mpi://SELF"] * count), members=sets.gather(which),
                info="{}", first_seen_ns=self.now_ns,
            ),
        }  # fmt: skip

    def work(self, streamed=slice(None)):
        """`streamed` picks the ranks of which it gives the records."""
        samples = [] if self._steps else [self._sample()]
        starts, ends = self._times()
        tables = {"records": self._records(starts, ends, streamed), **self._sums(starts, ends)}
        self._steps += self._job.steps_a_round
        self.now_ns += self._job.round_ns
        tables["activity"] = pl.concat([*samples, self._sample()])
        return tables | self._present("MPI_Allreduce", ends[:, -1, -1])

    def hang(self):
        first = self._stuck_ns is None
        self._stuck_ns = self._stuck_ns or self.now_ns
        self.now_ns += self._job.round_ns
        self._mpi_ns = self._mpi_ns + self._job.round_ns
        rank, size, steps = self._rank, self._job.size, self._steps
        call = {"op": int(Op.RECEIVE), "flags": _POSTS, "comm": 1, "tag": 7, "bytes": 8}
        call["peer"] = (rank + 1) % size
        tables = {"activity": self._sample(), **self._present("MPI_Recv", self._stuck_ns, **call)}
        if not first:
            return tables
        tables["stills"] = frame(
            "stills", rank.shape, rank=rank, progress=steps * CALLS_A_STEP, time_ns=self.now_ns
        )
        tables["pending"] = frame(
            "pending", rank.shape, rank=rank, function=_NUMBERS["MPI_Recv"],
            site=_SITES["MPI_Recv"], posted_ns=self._stuck_ns, **call, waiter=0,
        )  # fmt: skip
        counted = {"comm": 1, "unverified": False}
        messages = frame(
            "channels", (len(rank), 4), rank=rank[:, None], **counted, tag=np.array([0, 1, 1, 0]),
            peer=(rank[:, None] + np.array([-1, 1, -1, 1])) % size,
            sent=np.array([1, 1, 0, 0]) * steps, received=np.array([0, 0, 1, 1]) * steps,
            function=_NUMBERS["MPI_Isend"], site=_SITES["MPI_Isend"],
        )  # fmt: skip
        collectives = frame(
            "channels", rank.shape, rank=rank, **counted, sent=steps, received=0,
            function=_NUMBERS["MPI_Allreduce"], site=_SITES["MPI_Allreduce"],
        )  # fmt: skip
        return tables | {"channels": pl.concat([messages, collectives])}


def give(writer, tables):
    for table, rows in tables.items():
        (writer.replace if TABLES[table].latest else writer.append)(table, rows)


def record(path, job, rounds, hung_rounds=0, budget_bytes=2**31):
    """Write a finished recording of the job, through the hub's writer."""
    writer = Writer(directory.create(path), job.info, budget_bytes)
    ranks = Ranks(job, range(job.size))
    give(writer, job.definitions())
    for number in range(rounds + hung_rounds):
        give(writer, ranks.work() if number < rounds else ranks.hang())
        writer.commit(ranks.now_ns)
    writer.close(ranks.now_ns)


if __name__ == "__main__":
    hung_rounds = 5 if "--hang" in sys.argv else 0
    record(Path(sys.argv[1]), Job(int(sys.argv[2]), 10, 10**9), 20, hung_rounds)
