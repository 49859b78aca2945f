"""The tables of a recording, each with its columns and its policy.

Times are nanoseconds since the run's start. `rank` and `peer` are ranks in the job. `function`,
`site`, `context` and `comm` are numbers that hold for the whole recording, and each has a table
that defines it.
"""

from mpiscope.recording.codes import FAMILIES, Flag, Op
from mpiscope.recording.table import Bins, Column, Loss, Reporter, Samples, Sums, Table

__all__ = ["FAMILIES", "SUMMARIZED", "SUMMARY", "TABLES", "Flag", "Op"]

# A table that has a summary keeps it under its own name with this ending.
SUMMARY = "_summary"
# Nearly every answer reads all of `drops`, so past this many rows only coarser ones are kept.
_MOST_DROPS = 200_000

BOOL, TEXT, FLOAT64 = Column("Boolean"), Column("String"), Column("Float64")
UINT8, UINT16, UINT64 = Column("UInt8"), Column("UInt16"), Column("UInt64")
INT32, INT64 = Column("Int32"), Column("Int64")
INT32_LIST, TEXT_LIST = Column("Int32", is_list=True), Column("String", is_list=True)

_LASTING, _INSTANT = ("start_ns", "end_ns"), ("time_ns", "time_ns")

_RANK = {"generation": INT32, "rank": INT32}

_OPERATION = {
    "op": UINT8,
    "flags": UINT16,
    "comm": INT32,
    # The root, for a collective. Null for none, MPI_PROC_NULL and an unresolved wildcard.
    "peer": INT32,
    "tag": INT32,
    # Counts from 1 along a channel (comm, source, dest, tag), or along a communicator's
    # collectives. A receive has it on completion. Null where unknown.
    "ordinal": INT64,
    # Joins a POSTS row to its COMPLETES and NUMBERS rows, and rises in the order of posting on
    # its rank. Null for a blocking send or collective.
    "request": INT64,
}

# A row with `repeats` > 0 is a call, and its bytes are those of the whole call. It also stands
# for at most one operation. A call's other operations (the requests of a Waitall or Startall,
# the receive of a Sendrecv) are rows with `repeats` 0 just before it, with its `seq` and times.
# A send's bytes count where it POSTS, a receive's where it COMPLETES. A matched probe POSTS.
_RECORD = {
    **_RANK,
    "thread": INT32,
    # How many calls this thread gave to the stream before this one.
    "seq": INT64,
    "function": UINT16,
    "site": INT32,
    "context": INT32,
    "start_ns": INT64,
    "end_ns": INT64,
    "repeats": INT64,
    **_OPERATION,
    "sent_bytes": INT64,
    "received_bytes": INT64,
    # The size of the buffer where a receive POSTS or COMPLETES; else 0.
    "capacity_bytes": INT64,
    # The part of a POLL row's span that lay between the polls; else 0.
    "outside_ns": INT64,
    # The MPI error class: 0 is success.
    "error": INT32,
}

# A row of totals covers exactly those calls of its key that began in (after_ns, last_ns].
_COVERED = ("after_ns", "last_ns")

TABLES: dict[str, Table] = {
    # Definitions.
    "functions": Table(Reporter.HUB).with_columns(
        function=UINT16,
        name=TEXT,
        family=TEXT,
        # False for trivial queries, which are counted but neither timed nor streamed.
        timed=BOOL,
    ),
    # Site 0 is the unknown one, and has no row. `caller` is the enclosing function's name.
    "sites": Table(Reporter.HUB).with_columns(
        site=INT32, file=TEXT, line=INT32, caller=TEXT, code=TEXT
    ),
    # One row for each region that is open in a context. Context 0 has none, and -1 is unknown.
    "contexts": Table(Reporter.HUB).with_columns(context=INT32, name=TEXT),
    # A communicator gets a new row when it is renamed or found ambiguous: the last one holds.
    "communicators": Table(Reporter.HUB).with_columns(
        generation=INT32,
        comm=INT32,
        name=TEXT,
        parent=INT32,
        pset=TEXT,
        # Where `pset` came from, on the first rank that reported the communicator.
        session=INT32,
        made_by=TEXT,
        # In the communicator's order. `remote` is an inter-communicator's other group.
        members=INT32_LIST,
        remote=INT32_LIST,
        # False if the ranks may not all mean the same communicator by this number.
        verified=BOOL,
        # What its members' probes know it by.
        key=UINT64,
    ),
    # The stream, which may lose.
    "records": Table(span=_LASTING, loss=Loss("calls", weight="repeats")).with_columns(**_RECORD),
    # Exact increments. `max_ns` is set only where the row holds its key's longest call so far.
    # An untimed function has null for both times, and its cover is when the relay looked.
    "totals": Table(
        span=_COVERED,
        summary=Sums(("calls", "total_ns", "sent_bytes", "received_bytes"), maximized=("max_ns",)),
    ).with_columns(
        **_RANK,
        thread=INT32,
        function=UINT16,
        site=INT32,
        context=INT32,
        after_ns=INT64,
        last_ns=INT64,
        calls=INT64,
        total_ns=INT64,
        max_ns=INT64,
        sent_bytes=INT64,
        received_bytes=INT64,
    ),
    # Exact increments of point-to-point sends. `size_class` is the bit length of the size.
    "traffic": Table(span=_COVERED, summary=Sums(("messages", "bytes"))).with_columns(
        **_RANK,
        thread=INT32,
        peer=INT32,
        size_class=UINT8,
        context=INT32,
        after_ns=INT64,
        last_ns=INT64,
        messages=INT64,
        bytes=INT64,
    ),
    # Samples of running sums. `mpi_ns` adds up threads and includes calls in flight, `calls`
    # counts timed calls, and `idle_ns` is an engine's time between cells.
    "activity": Table(span=_INSTANT, summary=Samples(counters=("calls", "mpi_ns"))).with_columns(
        **_RANK, time_ns=INT64, calls=INT64, mpi_ns=INT64, idle_ns=INT64, cpu_ns=INT64
    ),
    # The calls of `records` in brief, which outlives them. A row stands for calls of the `ranks`
    # ranks from `rank` on that began close together: they lay within its span, and took `mpi_ns`.
    "coverage": Table(Reporter.HUB, span=_LASTING, summary=Bins()).with_columns(
        rank=INT32,
        ranks=INT32,
        function=UINT16,
        site=INT32,
        context=INT32,
        start_ns=INT64,
        end_ns=INT64,
        calls=INT64,
        mpi_ns=INT64,
    ),
    # Regions that have ended. `index` counts the earlier runs of that name on that rank.
    "regions": Table(span=_LASTING, loss=Loss("notes")).with_columns(
        **_RANK, name=TEXT, index=INT64, start_ns=INT64, end_ns=INT64, mpi_ns=INT64, calls=INT64
    ),
    # `name` says what was lost: "calls" from the stream; "notes" (regions, samples); or, past a
    # limit, "sites", "totals", "threads", "requests" or "channels"; "processes" of another job;
    # or an event's name.
    "drops": Table(
        Reporter.AGENT, span=_LASTING, summary=Sums(("count",)), most_rows=_MOST_DROPS
    ).with_columns(
        **_RANK, thread=INT32, stage=TEXT, name=TEXT, count=INT64, start_ns=INT64, end_ns=INT64
    ),
    # From `time_ns` until its next row, times on a host are this close to the hub's clock.
    "clocks": Table().with_columns(host=TEXT, time_ns=INT64, uncertainty_ns=INT64),
    # The present.
    "ranks": Table(latest=True).with_columns(
        **_RANK,
        host=TEXT,
        pid=INT32,
        cpus=INT32_LIST,
        cpu_ns=INT64,
        state=TEXT,
        # The call in flight, else the last one.
        function=UINT16,
        site=INT32,
        since_ns=INT64,
        mpi_ns=INT64,
        # When watching began, and the last time that the process was seen alive.
        first_seen_ns=INT64,
        seen_ns=INT64,
        # MPI was already initialized when the probe came in, so earlier traffic is unknown.
        late=BOOL,
        # "single", "funneled", "serialized" or "multiple"; null before initialization.
        thread_level=TEXT,
        agent=BOOL,
        # made = kept + filtered + dropped + in_flight
        made=INT64,
        kept=INT64,
        filtered=INT64,
        dropped=INT64,
        in_flight=INT64,
        # The exception that ended the last cell or the script.
        error=TEXT,
        error_file=TEXT,
        error_line=INT32,
        traceback=TEXT,
    ),
    # Each thread that has called MPI. `start_ns` is null unless a call is in flight; the
    # operation is that of the call in flight, or of the last unsuccessful poll.
    "threads": Table(latest=True).with_columns(
        **_RANK,
        thread=INT32,
        tid=INT32,
        alive=BOOL,
        function=UINT16,
        site=INT32,
        start_ns=INT64,
        last_end_ns=INT64,
        **_OPERATION,
        bytes=INT64,
        # Timed calls completed, unsuccessful polls aside.
        progress=INT64,
        # The present run of unsuccessful polls, if any, and the time inside them.
        polling_since_ns=INT64,
        polls=INT64,
        polled_ns=INT64,
    ),
    # Polls whose record is still gaining repeats. It moves to `records` when it is complete.
    "open_polls": Table(latest=True).with_columns(**_RECORD),
    "open_regions": Table(latest=True).with_columns(
        **_RANK, name=TEXT, index=INT64, start_ns=INT64
    ),
    # `pending` and `channels` are read when a rank stands still or ends. They are current while
    # their `progress` equals the sum over the rank's `threads`; `stills` has it for each rank.
    # `tids` are all the threads that the process had then.
    "stills": Table(latest=True).with_columns(
        **_RANK, progress=INT64, time_ns=INT64, tids=INT32_LIST
    ),
    # Operations posted and not completed, blocking receives among them. `function` and `site`
    # are the posting call's. `waiter` is the thread now in a call that waits for or tests it.
    "pending": Table(latest=True).with_columns(
        **_RANK,
        function=UINT16,
        site=INT32,
        posted_ns=INT64,
        **_OPERATION,
        bytes=INT64,
        waiter=INT32,
        polled_ns=INT64,
    ),
    # Sends posted to `peer` and receives from it known to have matched, with the last send's
    # origin. The row with a null peer and tag has the collectives entered, in `sent`.
    "channels": Table(latest=True).with_columns(
        **_RANK,
        comm=INT32,
        peer=INT32,
        tag=INT32,
        sent=INT64,
        received=INT64,
        function=UINT16,
        site=INT32,
        # On the row of collectives: a receive on this communicator went untracked.
        unverified=BOOL,
    ),
    # Every thread of a rank's process, as its agent last saw them. `kind` is "python" or "native"
    # for the program's, "pool" for native workers older than MPI's initialization, such as those
    # of BLAS, and "service" for MPI's, the engine's and mpiscope's. A `parked` thread
    # has not run since the sample before, and only another thread can wake it. `file` and `line`
    # are the innermost of the user's own code in `stack`.
    "samples": Table(Reporter.AGENT, latest=True).with_columns(
        **_RANK,
        time_ns=INT64,
        tid=INT32,
        name=TEXT,
        kind=TEXT,
        asleep=BOOL,
        parked=BOOL,
        cpu_ns=INT64,
        file=TEXT,
        line=INT32,
        stack=TEXT,
    ),
    # The layers of each rank's tool stack.
    "stacks": Table(latest=True).with_columns(
        **_RANK,
        position=INT32,
        tool=TEXT,
        # "recorder", "builtin", "c", "pmpi" or "python"
        kind=TEXT,
        enabled=BOOL,
        calls=INT64,
        # Estimated from a sample of the calls. Null for the recorder, which does not time itself.
        self_ns=INT64,
        options=TEXT,
        origin=TEXT,
        added_ns=INT64,
        functions=TEXT_LIST,
        # Large-count calls that went past a tool which wraps only the plain form.
        passed_by=INT64,
        errors=INT64,
        traceback=TEXT,
    ),
    "stack_changes": Table().with_columns(**_RANK, time_ns=INT64, tool=TEXT, change=TEXT),
    # What the agent reports.
    "catalog": Table(Reporter.AGENT).with_columns(
        kind=TEXT,
        name=TEXT,
        var_class=TEXT,
        datatype=TEXT,
        binding=TEXT,
        scope=TEXT,
        category=TEXT,
        choices=TEXT_LIST,
        provider=TEXT,
        description=TEXT,
    ),
    "cvars": Table(Reporter.AGENT).with_columns(**_RANK, time_ns=INT64, name=TEXT, value=TEXT),
    # A write is "pending" until a later row says "written", "cancelled" or "failed". `note` has
    # the reason, or what else the write needs before it takes effect.
    "cvar_writes": Table(Reporter.AGENT).with_columns(
        **_RANK, time_ns=INT64, name=TEXT, value=TEXT, previous=TEXT, state=TEXT, note=TEXT
    ),
    # When the agent began or ceased to follow a "pvar" or an "event". `peers` is set where a pvar
    # has an element for each rank of a communicator.
    "watches": Table(Reporter.AGENT).with_columns(
        **_RANK,
        time_ns=INT64,
        kind=TEXT,
        name=TEXT,
        var_class=TEXT,
        object=TEXT,
        peers=INT32_LIST,
        active=BOOL,
        note=TEXT,
    ),
    # Increments of the events that callbacks missed, and of those that a dropped handler was told
    # of. `reason` is "safety", with the level that was demanded, or "buffer".
    "event_drops": Table(Reporter.AGENT).with_columns(
        **_RANK,
        time_ns=INT64,
        name=TEXT,
        origin=TEXT,
        reason=TEXT,
        demanded=TEXT,
        dropped=INT64,
        reported=INT64,
    ),
    # An element keeps its value until its next row.
    "pvars": Table(Reporter.AGENT, span=_INSTANT, loss=Loss("notes")).with_columns(
        **_RANK, name=TEXT, var_class=TEXT, object=TEXT, element=INT32, time_ns=INT64, value=FLOAT64
    ),
    "events": Table(Reporter.AGENT, span=_INSTANT, loss=Loss(name=None)).with_columns(
        **_RANK, name=TEXT, origin=TEXT, time_ns=INT64, fields=TEXT
    ),
    # A session has a row when it starts and another when it ends: the last one holds.
    "sessions": Table().with_columns(
        **_RANK, session=INT32, thread_level=TEXT, start_ns=INT64, end_ns=INT64, info=TEXT
    ),
    "psets": Table(Reporter.AGENT).with_columns(
        **_RANK,
        session=INT32,
        name=TEXT,
        size=INT32,
        members=INT32_LIST,
        info=TEXT,
        first_seen_ns=INT64,
    ),
}

SUMMARIZED = tuple(name for name, table in TABLES.items() if table.summary)
