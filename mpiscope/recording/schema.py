"""The tables of a recording, stated once for the writer and the reader.

Times are nanoseconds since the run's start. `rank` and `peer` are ranks in the job. `function`,
`site`, `context` and `comm` are numbers that hold for the whole recording, and each has a table
that defines it.
"""

from dataclasses import dataclass, replace

import polars as pl

from mpiscope.recording.codes import FAMILIES, Flag, Op

__all__ = ["FAMILIES", "SUMMARIZED", "SUMMARY", "TABLES", "Flag", "Op", "Table"]


@dataclass(frozen=True)
class Table:
    """A table that only grows or, with `latest`, one that each commit may replace whole."""

    columns: pl.Schema
    latest: bool = False
    # The columns whose least and greatest value are a chunk's `start_ns` and `end_ns`.
    span: tuple[str, str] | None = None


Columns = dict[str, pl.DataType | type[pl.DataType]]


def _log(**columns: pl.DataType | type[pl.DataType]) -> Table:
    return Table(pl.Schema(columns))


def _latest(**columns: pl.DataType | type[pl.DataType]) -> Table:
    return Table(pl.Schema(columns), latest=True)


_RANK: Columns = {"generation": pl.Int32, "rank": pl.Int32}

_OPERATION: Columns = {
    "op": pl.UInt8,
    "flags": pl.UInt16,
    "comm": pl.Int32,
    # The root, for a collective. Null for none, MPI_PROC_NULL and an unresolved wildcard.
    "peer": pl.Int32,
    "tag": pl.Int32,
    # Counts from 1 along a channel (comm, source, dest, tag), or along a communicator's
    # collectives. A receive has it on completion. Null where unknown.
    "ordinal": pl.Int64,
    # Joins a POSTS row to its COMPLETES and NUMBERS rows, and rises in the order of posting on
    # its rank. Null for a blocking send or collective.
    "request": pl.Int64,
}

# A row with `repeats` > 0 is a call, and its bytes are those of the whole call. It also stands
# for at most one operation. A call's other operations (the requests of a Waitall or Startall,
# the receive of a Sendrecv) are rows with `repeats` 0 just before it, with its `seq` and times.
# A send's bytes count where it POSTS, a receive's where it COMPLETES. A matched probe POSTS.
_RECORD: Columns = {
    **_RANK,
    "thread": pl.Int32,
    # How many calls this thread gave to the stream before this one.
    "seq": pl.Int64,
    "function": pl.UInt16,
    "site": pl.Int32,
    "context": pl.Int32,
    "start_ns": pl.Int64,
    "end_ns": pl.Int64,
    "repeats": pl.Int64,
    **_OPERATION,
    "sent_bytes": pl.Int64,
    "received_bytes": pl.Int64,
    # The size of the buffer where a receive POSTS or COMPLETES; else 0.
    "capacity_bytes": pl.Int64,
    # The part of a POLL row's span that lay between the polls; else 0.
    "outside_ns": pl.Int64,
    # The MPI error class: 0 is success.
    "error": pl.Int32,
}

# A row of totals covers exactly those calls of its key that began in (after_ns, last_ns].
_COVER: Columns = {"after_ns": pl.Int64, "last_ns": pl.Int64}

TABLES: dict[str, Table] = {
    # Definitions.
    "functions": _log(
        function=pl.UInt16,
        name=pl.String,
        family=pl.String,
        # False for trivial queries, which are counted but neither timed nor streamed.
        timed=pl.Boolean,
    ),
    # Site 0 is the unknown one, and has no row. `caller` is the enclosing function's name.
    "sites": _log(site=pl.Int32, file=pl.String, line=pl.Int32, caller=pl.String, code=pl.String),
    # One row for each region that is open in a context. Context 0 has none, and -1 is unknown.
    "contexts": _log(context=pl.Int32, name=pl.String),
    # A communicator gets a new row when it is renamed or found ambiguous: the last one holds.
    "communicators": _log(
        generation=pl.Int32,
        comm=pl.Int32,
        name=pl.String,
        parent=pl.Int32,
        pset=pl.String,
        # Where `pset` came from, on the first rank that reported the communicator.
        session=pl.Int32,
        made_by=pl.String,
        # In the communicator's order. `remote` is an inter-communicator's other group.
        members=pl.List(pl.Int32),
        remote=pl.List(pl.Int32),
        # False if the ranks may not all mean the same communicator by this number.
        verified=pl.Boolean,
        # What its members' probes know it by.
        key=pl.UInt64,
    ),
    # The stream, which may lose.
    "records": _log(**_RECORD),
    # Exact increments. `max_ns` is set only where the row holds its key's longest call so far.
    # An untimed function has null for both times, and its cover is when the relay looked.
    "totals": _log(
        **_RANK,
        thread=pl.Int32,
        function=pl.UInt16,
        site=pl.Int32,
        context=pl.Int32,
        **_COVER,
        calls=pl.Int64,
        total_ns=pl.Int64,
        max_ns=pl.Int64,
        sent_bytes=pl.Int64,
        received_bytes=pl.Int64,
    ),
    # Exact increments of point-to-point sends. `size_class` is the bit length of the size.
    "traffic": _log(
        **_RANK,
        thread=pl.Int32,
        peer=pl.Int32,
        size_class=pl.UInt8,
        context=pl.Int32,
        **_COVER,
        messages=pl.Int64,
        bytes=pl.Int64,
    ),
    # Samples of running sums. `mpi_ns` adds up threads and includes calls in flight, `calls`
    # counts timed calls, and `idle_ns` is an engine's time between cells.
    "activity": _log(
        **_RANK,
        time_ns=pl.Int64,
        calls=pl.Int64,
        mpi_ns=pl.Int64,
        idle_ns=pl.Int64,
        cpu_ns=pl.Int64,
    ),
    # The calls of `records` in brief, which outlives them. A row stands for calls of the `ranks`
    # ranks from `rank` on that began close together: they lay within its span, and took `mpi_ns`.
    "coverage": _log(
        rank=pl.Int32,
        ranks=pl.Int32,
        function=pl.UInt16,
        site=pl.Int32,
        context=pl.Int32,
        start_ns=pl.Int64,
        end_ns=pl.Int64,
        calls=pl.Int64,
        mpi_ns=pl.Int64,
    ),
    # Regions that have ended. `index` counts the earlier runs of that name on that rank.
    "regions": _log(
        **_RANK,
        name=pl.String,
        index=pl.Int64,
        start_ns=pl.Int64,
        end_ns=pl.Int64,
        mpi_ns=pl.Int64,
        calls=pl.Int64,
    ),
    # `name` says what was lost: "calls" from the stream; "notes" (regions, samples); or, past a
    # limit, "sites", "totals", "threads", "requests" or "channels"; "processes" of another job;
    # or an event's name.
    "drops": _log(
        **_RANK,
        thread=pl.Int32,
        stage=pl.String,
        name=pl.String,
        count=pl.Int64,
        start_ns=pl.Int64,
        end_ns=pl.Int64,
    ),
    # From `time_ns` until its next row, times on a host are this close to the hub's clock.
    "clocks": _log(host=pl.String, time_ns=pl.Int64, uncertainty_ns=pl.Int64),
    # The present.
    "ranks": _latest(
        **_RANK,
        host=pl.String,
        pid=pl.Int32,
        cpus=pl.List(pl.Int32),
        cpu_ns=pl.Int64,
        state=pl.String,
        # The call in flight, else the last one.
        function=pl.UInt16,
        site=pl.Int32,
        since_ns=pl.Int64,
        mpi_ns=pl.Int64,
        # When watching began, and the last time that the process was seen alive.
        first_seen_ns=pl.Int64,
        seen_ns=pl.Int64,
        # MPI was already initialized when the probe came in, so earlier traffic is unknown.
        late=pl.Boolean,
        # "single", "funneled", "serialized" or "multiple"; null before initialization.
        thread_level=pl.String,
        agent=pl.Boolean,
        # made = kept + filtered + dropped + in_flight
        made=pl.Int64,
        kept=pl.Int64,
        filtered=pl.Int64,
        dropped=pl.Int64,
        in_flight=pl.Int64,
        # The exception that ended the last cell or the script.
        error=pl.String,
        error_file=pl.String,
        error_line=pl.Int32,
        traceback=pl.String,
    ),
    # Each thread that has called MPI. `start_ns` is null unless a call is in flight; the
    # operation is that of the call in flight, or of the last unsuccessful poll.
    "threads": _latest(
        **_RANK,
        thread=pl.Int32,
        tid=pl.Int32,
        alive=pl.Boolean,
        function=pl.UInt16,
        site=pl.Int32,
        start_ns=pl.Int64,
        last_end_ns=pl.Int64,
        **_OPERATION,
        bytes=pl.Int64,
        # Timed calls completed, unsuccessful polls aside.
        progress=pl.Int64,
        # The present run of unsuccessful polls, if any, and the time inside them.
        polling_since_ns=pl.Int64,
        polls=pl.Int64,
        polled_ns=pl.Int64,
    ),
    # Polls whose record is still gaining repeats. It moves to `records` when it is complete.
    "open_polls": _latest(**_RECORD),
    "open_regions": _latest(**_RANK, name=pl.String, index=pl.Int64, start_ns=pl.Int64),
    # `pending` and `channels` are read when a rank stands still or ends. They are current while
    # their `progress` equals the sum over the rank's `threads`; `stills` has it for each rank.
    # `tids` are all the threads that the process had then.
    "stills": _latest(**_RANK, progress=pl.Int64, time_ns=pl.Int64, tids=pl.List(pl.Int32)),
    # Operations posted and not completed, blocking receives among them. `function` and `site`
    # are the posting call's. `waiter` is the thread now in a call that waits for or tests it.
    "pending": _latest(
        **_RANK,
        function=pl.UInt16,
        site=pl.Int32,
        posted_ns=pl.Int64,
        **_OPERATION,
        bytes=pl.Int64,
        waiter=pl.Int32,
        polled_ns=pl.Int64,
    ),
    # Sends posted to `peer` and receives from it known to have matched, with the last send's
    # origin. The row with a null peer and tag has the collectives entered, in `sent`.
    "channels": _latest(
        **_RANK,
        comm=pl.Int32,
        peer=pl.Int32,
        tag=pl.Int32,
        sent=pl.Int64,
        received=pl.Int64,
        function=pl.UInt16,
        site=pl.Int32,
        # On the row of collectives: a receive on this communicator went untracked.
        unverified=pl.Boolean,
    ),
    # Every thread of a rank's process, as its agent last saw them. `kind` is "python" or "native"
    # for the program's, "pool" for native workers older than MPI's initialization, such as those
    # of BLAS, and "service" for MPI's, the engine's and mpiscope's. A `parked` thread
    # has not run since the sample before, and only another thread can wake it. `file` and `line`
    # are the innermost of the user's own code in `stack`.
    "samples": _latest(
        **_RANK,
        time_ns=pl.Int64,
        tid=pl.Int32,
        name=pl.String,
        kind=pl.String,
        asleep=pl.Boolean,
        parked=pl.Boolean,
        cpu_ns=pl.Int64,
        file=pl.String,
        line=pl.Int32,
        stack=pl.String,
    ),
    # The layers of each rank's tool stack.
    "stacks": _latest(
        **_RANK,
        position=pl.Int32,
        tool=pl.String,
        # "recorder", "builtin", "c", "pmpi" or "python"
        kind=pl.String,
        enabled=pl.Boolean,
        calls=pl.Int64,
        # Estimated from a sample of the calls. Null for the recorder, which does not time itself.
        self_ns=pl.Int64,
        options=pl.String,
        origin=pl.String,
        added_ns=pl.Int64,
        functions=pl.List(pl.String),
        # Large-count calls that went past a tool which wraps only the plain form.
        passed_by=pl.Int64,
        errors=pl.Int64,
        traceback=pl.String,
    ),
    "stack_changes": _log(**_RANK, time_ns=pl.Int64, tool=pl.String, change=pl.String),
    # What the agent reports.
    "catalog": _log(
        kind=pl.String,
        name=pl.String,
        var_class=pl.String,
        datatype=pl.String,
        binding=pl.String,
        scope=pl.String,
        category=pl.String,
        choices=pl.List(pl.String),
        provider=pl.String,
        description=pl.String,
    ),
    "cvars": _log(**_RANK, time_ns=pl.Int64, name=pl.String, value=pl.String),
    # A write is "pending" until a later row says "written", "cancelled" or "failed". `note` has
    # the reason, or what else the write needs before it takes effect.
    "cvar_writes": _log(
        **_RANK,
        time_ns=pl.Int64,
        name=pl.String,
        value=pl.String,
        previous=pl.String,
        state=pl.String,
        note=pl.String,
    ),
    # When the agent began or ceased to follow a "pvar" or an "event". `peers` is set where a pvar
    # has an element for each rank of a communicator.
    "watches": _log(
        **_RANK,
        time_ns=pl.Int64,
        kind=pl.String,
        name=pl.String,
        var_class=pl.String,
        object=pl.String,
        peers=pl.List(pl.Int32),
        active=pl.Boolean,
        note=pl.String,
    ),
    # Increments of the events that callbacks missed, and of those that a dropped handler was told
    # of. `reason` is "safety", with the level that was demanded, or "buffer".
    "event_drops": _log(
        **_RANK,
        time_ns=pl.Int64,
        name=pl.String,
        origin=pl.String,
        reason=pl.String,
        demanded=pl.String,
        dropped=pl.Int64,
        reported=pl.Int64,
    ),
    # An element keeps its value until its next row.
    "pvars": _log(
        **_RANK,
        name=pl.String,
        var_class=pl.String,
        object=pl.String,
        element=pl.Int32,
        time_ns=pl.Int64,
        value=pl.Float64,
    ),
    "events": _log(**_RANK, name=pl.String, origin=pl.String, time_ns=pl.Int64, fields=pl.String),
    # A session has a row when it starts and another when it ends: the last one holds.
    "sessions": _log(
        **_RANK,
        session=pl.Int32,
        thread_level=pl.String,
        start_ns=pl.Int64,
        end_ns=pl.Int64,
        info=pl.String,
    ),
    "psets": _log(
        **_RANK,
        session=pl.Int32,
        name=pl.String,
        size=pl.Int32,
        members=pl.List(pl.Int32),
        info=pl.String,
        first_seen_ns=pl.Int64,
    ),
}

_SPANS = {
    **dict.fromkeys(("records", "coverage", "drops"), ("start_ns", "end_ns")),
    **dict.fromkeys(("totals", "traffic"), ("after_ns", "last_ns")),
    "activity": ("time_ns", "time_ns"),
}
TABLES |= {name: replace(TABLES[name], span=span) for name, span in _SPANS.items()}

# Each of these has a second table, with its columns, that holds it at coarser scales of time.
SUMMARIZED = ("totals", "traffic", "activity", "coverage", "drops")
SUMMARY = "_summary"
TABLES |= {name + SUMMARY: TABLES[name] for name in SUMMARIZED}
