"""The tables of a recording, each with its columns and its policy.

Times are nanoseconds since the run's start. `rank` and `peer` are ranks in the job. `function`,
`site`, `path`, `context` and `comm` are numbers that hold for the whole recording, and each has a
table that defines it.
"""

from mpiscope.recording.check_schema import CHECK_TABLES
from mpiscope.recording.codes import FAMILIES, Flag, Op
from mpiscope.recording.column_types import (
    BOOL,
    CALL,
    COUNT,
    FLOAT64,
    INT32,
    INT32_LIST,
    INT64,
    RANK,
    REMARK,
    TEXT,
    TEXT_LIST,
    TIME,
    UINT8,
    UINT16,
    UINT64,
)
from mpiscope.recording.table import (
    Bins,
    Loss,
    Reporter,
    Samples,
    Sums,
    Table,
    optional,
    required,
)

__all__ = ["FAMILIES", "SUMMARY", "TABLES", "Flag", "Op"]

# A table that has a summary keeps it under its own name with this ending.
SUMMARY = "_summary"
# The characters of a line that a column `code` has.
LONGEST_CODE = 500
# What the table `sources` takes, as UTF-8.
MOST_BYTES_A_SOURCE, MOST_BYTES_OF_SOURCES = 1 << 20, 8 << 20

_LASTING, _INSTANT = ("start_ns", "end_ns"), ("time_ns", "time_ns")

# Tells apart nodes with one host name. The hub numbers each relay, and one that takes over from
# another keeps its number. Where it is null, the host name alone stands for the node.
_NODE = optional(INT32)
# As CALL where every row has one, with the regions that were open.
_CALL_IN_CONTEXT = {"function": required(UINT16), "site": INT32, "context": INT32}

_OPERATION = {
    "op": UINT8,
    "flags": UINT16,
    "comm": INT32,
    # The root, for a collective. Null for none, MPI_PROC_NULL and an unresolved wildcard.
    "peer": INT32,
    "tag": INT32,
    # Counts from 1 along a channel (comm, source, dest, tag), or along a communicator's
    # collectives. A receive has it on completion. Null where unknown. For a persistent
    # collective, see PERSISTENT_TAG_STEP.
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
    **RANK,
    "thread": required(INT32),
    # How many calls this thread gave to the stream before this one.
    "seq": COUNT,
    **_CALL_IN_CONTEXT,
    "start_ns": TIME,
    "end_ns": TIME,
    "repeats": COUNT,
    **_OPERATION | {"op": required(UINT8), "flags": required(UINT16)},
    "sent_bytes": INT64,
    "received_bytes": INT64,
    # The size of the buffer where a receive POSTS or COMPLETES; else 0.
    "capacity_bytes": optional(INT64),
    # The part of a POLL row's span that lay between the polls; else 0.
    "outside_ns": INT64,
    # The MPI error class: 0 is success.
    "error": INT32,
}

# A row of totals covers exactly those calls of its key that began in (after_ns, last_ns].
_COVERED = ("after_ns", "last_ns")

_MEMORY = {
    "rss_bytes": COUNT,
    # The same, or the highest since the last sample if that was the highest so far.
    "peak_bytes": COUNT,
    # What is neither a file's nor shared, as the segment is. It includes what was swapped out.
    "anonymous_bytes": INT64,
    # What all processes under the rank's limit use, less the cache of files.
    "used_bytes": INT64,
    # As in `activity`.
    "calls": COUNT,
    "idle_ns": COUNT,
}

_DROP = {
    "generation": INT32,
    "rank": INT32,
    "thread": INT32,
    "stage": required(TEXT),
    "name": required(TEXT),
    "count": COUNT,
    "start_ns": INT64,
    "end_ns": INT64,
}

TABLES: dict[str, Table] = {
    "functions": Table(Reporter.HUB).with_columns(
        function=required(UINT16),
        name=required(TEXT),
        family=TEXT,
        # False for trivial queries, which are counted but neither timed nor streamed.
        timed=BOOL,
    ),
    # Site 0 is the unknown one, and has no row. `caller` is the enclosing function's name.
    # `library` is the package or shared library, other than mpi4py, by way of which a line of
    # Python made the call. A line has a site for each `path` that leads through it to MPI, which
    # is 0 if unknown, and for each `method` of mpi4py, such as "allreduce", that is called there.
    "sites": Table(Reporter.HUB).with_columns(
        site=required(INT32),
        file=TEXT,
        line=INT32,
        caller=REMARK,
        code=REMARK,
        library=REMARK,
        path=optional(INT32),
        method=REMARK,
    ),
    # A call path is its innermost frame and its `parent`, which has a lower number. Path 0 has no
    # frame and no row. `library` is the frame's package or shared library, and null in the user's
    # own code.
    "paths": Table(Reporter.HUB).with_columns(
        path=required(INT32),
        parent=required(INT32),
        function=TEXT,
        file=TEXT,
        line=INT32,
        code=REMARK,
        library=TEXT,
        native=BOOL,
    ),
    # The text of the user's own files and cells that `sites` and `paths` name. A file that ran in
    # several versions has a row for each, and the `code` of a line tells which is meant.
    "sources": Table(Reporter.HUB).with_columns(file=required(TEXT), text=TEXT),
    # One row for each region that is open in a context. Context 0 has none, and -1 is unknown.
    "contexts": Table(Reporter.HUB).with_columns(context=required(INT32), name=required(TEXT)),
    # A communicator gets a new row when it is renamed, freed or found ambiguous: the last holds.
    "communicators": Table(Reporter.HUB).with_columns(
        generation=required(INT32),
        comm=required(INT32),
        name=REMARK,
        parent=optional(INT32),
        pset=REMARK,
        # Where `pset` came from, on the first rank that reported it. See `comm_sessions`.
        session=optional(INT32),
        made_by=REMARK,
        # In the communicator's order. `remote` is an inter-communicator's other group.
        members=required(INT32_LIST),
        remote=INT32_LIST,
        # False if the ranks may not all mean the same communicator by this number.
        verified=BOOL,
        # What its members' probes know it by.
        key=UINT64,
        # Pairs of a rank and a neighbor in the topology, which add to those of earlier rows. A
        # rank gives them in its first neighborhood collective, and is paired with itself too.
        edge_ranks=optional(INT32_LIST),
        edge_neighbors=optional(INT32_LIST),
        # A member has freed it.
        freed=optional(BOOL),
    ),
    # The session and the pset from which each member made a communicator. Each rank numbers its own
    # sessions, so the members may differ.
    "comm_sessions": Table().with_columns(**RANK, comm=INT32, session=INT32, pset=TEXT),
    # The stream of calls, from which some may be lost.
    "records": Table(span=_LASTING, loss=Loss("calls", weight="repeats")).with_columns(**_RECORD),
    # What the exact counters gained since their last row. `max_ns` is set only where the row holds
    # its key's longest call so far. An untimed function has null for both durations, and its span
    # is from one look of the relay to the next.
    "totals": Table(
        span=_COVERED,
        summary=Sums(("calls", "total_ns", "sent_bytes", "received_bytes"), maximized=("max_ns",)),
    ).with_columns(
        **RANK,
        thread=INT32,
        **_CALL_IN_CONTEXT,
        after_ns=TIME,
        last_ns=TIME,
        calls=COUNT,
        total_ns=INT64,
        max_ns=optional(INT64),
        sent_bytes=COUNT,
        received_bytes=COUNT,
    ),
    # The same for point-to-point sends. `size_class` is the bit length of the size.
    "traffic": Table(span=_COVERED, summary=Sums(("messages", "bytes"))).with_columns(
        **RANK,
        thread=INT32,
        peer=INT32,
        size_class=required(UINT8),
        context=INT32,
        after_ns=TIME,
        last_ns=TIME,
        messages=COUNT,
        bytes=COUNT,
    ),
    # Samples of running sums. `mpi_ns` adds up threads and includes calls in flight, `calls`
    # counts timed calls, and `idle_ns` is an engine's time between cells.
    "activity": Table(span=_INSTANT, summary=Samples(counters=("calls", "mpi_ns"))).with_columns(
        **RANK,
        time_ns=TIME,
        calls=COUNT,
        mpi_ns=COUNT,
        idle_ns=INT64,
        cpu_ns=optional(INT64),
        # The parts of the time outside MPI and of `mpi_ns` for which the process was suspended.
        suspended_compute_ns=optional(INT64),
        suspended_mpi_ns=optional(INT64),
        # The receives that it has posted, less those that were withdrawn without a message.
        receives=optional(INT64),
    ),
    # Samples of a rank's memory. A row of a summary has the highest values of its span.
    "memory": Table(span=_LASTING, summary=Sums((), maximized=tuple(_MEMORY))).with_columns(
        **RANK,
        start_ns=TIME,
        end_ns=TIME,
        **_MEMORY,
        # The lowest limit of the rank's cgroups or, if `cgroup` is null, the memory of its node.
        limit_bytes=INT64,
        cgroup=TEXT,
    ),
    # Where threads were found. A row has `samples` that agree in all else, lay within its span, and
    # stand for `time_ns` of the wall clock. `path` is 0 if the stack could not be read. `function`
    # is the MPI call in flight, if any. `main` marks the thread whose time is the rank's: the first
    # that called MPI. `state` is "running", "sleeping" or "io".
    "stack_samples": Table(span=_LASTING, summary=Sums(("samples", "time_ns"))).with_columns(
        **RANK,
        tid=INT32,
        main=required(BOOL),
        path=required(INT32),
        function=UINT16,
        context=INT32,
        state=TEXT,
        start_ns=TIME,
        end_ns=TIME,
        samples=COUNT,
        time_ns=COUNT,
    ),
    # The calls of `records` in bins of time, which outlive them. A row has calls of the `ranks`
    # ranks from `rank` on that began close together: they lay within its span, and took `mpi_ns`.
    "coverage": Table(Reporter.HUB, span=_LASTING, summary=Bins()).with_columns(
        rank=required(INT32),
        ranks=required(INT32),
        **_CALL_IN_CONTEXT,
        start_ns=TIME,
        end_ns=TIME,
        calls=COUNT,
        mpi_ns=COUNT,
    ),
    # Regions that have ended. `index` counts the earlier runs of that name on that rank.
    "regions": Table(span=_LASTING, loss=Loss("notes")).with_columns(
        **RANK,
        name=required(TEXT),
        index=COUNT,
        start_ns=TIME,
        end_ns=TIME,
        mpi_ns=INT64,
        calls=INT64,
    ),
    # `name` says what was lost: "calls" from the stream; "notes" (regions, samples);
    # "samples" of stacks; or, past a
    # limit, "sites", "paths", "totals", "threads", "requests" or "channels"; "processes" of
    # another job; or an event's name. Nearly every answer reads this table whole, so it is short.
    "drops": Table(
        span=_LASTING,
        summary=Sums(("count",)),
        most_rows=200_000,
        open_rows="open_drops",
    ).with_columns(**_DROP),
    # The calls of each thread since it was last streamed. They move to `drops` when it is again.
    "open_drops": Table(latest=True).with_columns(**_DROP),
    # From `time_ns` until its next row, times on a node are this close to the hub's clock.
    "clocks": Table().with_columns(
        host=required(TEXT), node=_NODE, time_ns=TIME, uncertainty_ns=COUNT
    ),
    # The present state. Each rank, and what it is doing.
    "ranks": Table(latest=True).with_columns(
        **RANK,
        host=TEXT,
        node=_NODE,
        pid=optional(INT32),
        cpus=optional(INT32_LIST),
        cpu_ns=optional(INT64),
        state=TEXT,
        # The call in flight, else the last one.
        **CALL,
        since_ns=INT64,
        mpi_ns=INT64,
        # When watching began, and the last time that the process was seen alive.
        first_seen_ns=INT64,
        seen_ns=INT64,
        # When the program went on after MPI had first come up and the agent had started.
        ready_ns=optional(INT64),
        # When a Python script had ended, and the interpreter began to shut down.
        exit_ns=optional(INT64),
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
        error=REMARK,
        error_file=REMARK,
        error_line=optional(INT32),
        traceback=REMARK,
    ),
    # Each thread that has called MPI. `start_ns` is null unless a call is in flight; the
    # operation is that of the call in flight, or of the last unsuccessful poll.
    "threads": Table(latest=True).with_columns(
        **RANK,
        thread=INT32,
        tid=INT32,
        alive=BOOL,
        **CALL,
        start_ns=INT64,
        last_end_ns=INT64,
        **_OPERATION,
        bytes=INT64,
        # Timed calls completed, unsuccessful polls aside.
        progress=COUNT,
        # The present run of unsuccessful polls, if any, and the time inside them.
        polling_since_ns=INT64,
        polls=INT64,
        polled_ns=COUNT,
    ),
    # Polls whose record is still gaining repeats. It moves to `records` when it is complete.
    "open_polls": Table(latest=True).with_columns(**_RECORD),
    "open_regions": Table(latest=True).with_columns(
        **RANK, name=required(TEXT), index=COUNT, start_ns=TIME
    ),
    # `pending` and `channels` are read only when a rank stops making progress, or ends. This says
    # when that was, and which threads (`tids`) the process had. They are up to date while this
    # `progress` equals the sum over the rank's `threads`.
    "stills": Table(latest=True).with_columns(
        **RANK, progress=COUNT, time_ns=TIME, tids=INT32_LIST
    ),
    # Operations posted and not completed, blocking receives among them. `function` and `site`
    # are the posting call's. `waiter` is the thread now in a call that waits for or tests it.
    "pending": Table(latest=True).with_columns(
        **RANK, **CALL, posted_ns=INT64, **_OPERATION, bytes=INT64, waiter=INT32, polled_ns=INT64
    ),
    # Sends posted to `peer` and receives from it known to have matched, with the last send's
    # origin. The row with a null peer and tag has the collectives entered, in `sent`. A member
    # that lacks that row has freed the communicator, and its counts there are gone.
    "channels": Table(latest=True).with_columns(
        **RANK,
        comm=INT32,
        peer=INT32,
        tag=INT32,
        sent=COUNT,
        received=COUNT,
        **CALL,
        # On the row of collectives: a receive on it went untracked, or a send was cancelled.
        unverified=BOOL,
    ),
    # Every thread of a rank's process, as its agent last saw them. `kind` is "python" or "native"
    # for the program's, "pool" for native workers older than MPI's initialization, such as those
    # of BLAS, and "service" for MPI's, the engine's and mpiscope's. A `parked` thread
    # has not run since the sample before, and only another thread can wake it. `file` and `line`
    # are the innermost of the user's own code in `stack`.
    "samples": Table(latest=True).with_columns(
        **RANK,
        time_ns=TIME,
        tid=INT32,
        name=REMARK,
        kind=TEXT,
        asleep=BOOL,
        parked=BOOL,
        cpu_ns=optional(INT64),
        file=REMARK,
        line=optional(INT32),
        stack=REMARK,
    ),
    # The last stack that the sampler read of each thread, with the columns of `stack_samples`. The
    # thread has been found there ever since `since_ns`.
    "thread_stacks": Table(latest=True).with_columns(
        **RANK,
        tid=INT32,
        name=REMARK,
        main=required(BOOL),
        path=required(INT32),
        function=UINT16,
        state=TEXT,
        since_ns=TIME,
    ),
    # The layers of each rank's tool stack.
    "stacks": Table(latest=True).with_columns(
        **RANK,
        position=required(INT32),
        tool=required(TEXT),
        # "recorder", "builtin", "c", "pmpi" or "python"
        kind=TEXT,
        enabled=BOOL,
        calls=INT64,
        # Estimated from a sample of the calls. Null for the recorder, which does not time itself.
        self_ns=optional(INT64),
        options=REMARK,
        origin=REMARK,
        added_ns=optional(INT64),
        functions=optional(TEXT_LIST),
        # Large-count calls that went past a tool which wraps only the plain form.
        passed_by=optional(INT64),
        errors=INT64,
        traceback=REMARK,
        # The reserved ranks run this tool's `serve`.
        serves=optional(BOOL),
    ),
    "stack_changes": Table().with_columns(**RANK, time_ns=TIME, tool=TEXT, change=TEXT),
    # The control variables, performance variables and events that are on offer.
    "catalog": Table().with_columns(
        kind=required(TEXT),
        name=required(TEXT),
        var_class=TEXT,
        datatype=REMARK,
        binding=REMARK,
        scope=REMARK,
        category=REMARK,
        choices=optional(TEXT_LIST),
        provider=REMARK,
        description=REMARK,
    ),
    "cvars": Table().with_columns(**RANK, time_ns=optional(INT64), name=required(TEXT), value=TEXT),
    # A reading stands for a row of `cvars` for each value in its list. A row of `cvars` with the
    # same rank, time and name takes that value's place.
    "cvar_lists": Table(Reporter.HUB).with_columns(
        cvar_list=required(INT32), name=required(TEXT), value=TEXT
    ),
    "cvar_readings": Table(Reporter.HUB).with_columns(
        **RANK, time_ns=TIME, cvar_list=required(INT32)
    ),
    # A write is "pending" until a later row says "written", "cancelled" or "failed". `note` has
    # the reason, or what else the write needs before it takes effect.
    "cvar_writes": Table().with_columns(
        **RANK,
        time_ns=INT64,
        name=required(TEXT),
        value=TEXT,
        previous=REMARK,
        state=required(TEXT),
        note=REMARK,
    ),
    # When the agent began or ceased to follow a "pvar" or an "event". `peers` is set where a pvar
    # has an element for each rank of a communicator.
    "watches": Table().with_columns(
        **RANK,
        time_ns=INT64,
        kind=TEXT,
        name=required(TEXT),
        var_class=TEXT,
        object=TEXT,
        peers=INT32_LIST,
        active=BOOL,
        note=REMARK,
    ),
    # Increments of the events that callbacks missed, and of those that a dropped handler was told
    # of. `reason` is "safety", with the level that was demanded, or "buffer".
    "event_drops": Table().with_columns(
        **RANK,
        time_ns=INT64,
        name=required(TEXT),
        origin=REMARK,
        reason=TEXT,
        demanded=TEXT,
        dropped=COUNT,
        reported=COUNT,
    ),
    # An element keeps its value until its next row.
    "pvars": Table(span=_INSTANT, loss=Loss("notes")).with_columns(
        **RANK,
        name=required(TEXT),
        var_class=REMARK,
        object=REMARK,
        element=INT32,
        time_ns=TIME,
        value=FLOAT64,
    ),
    "events": Table(span=_INSTANT, loss=Loss(name=None)).with_columns(
        **RANK, name=required(TEXT), origin=REMARK, time_ns=TIME, fields=REMARK
    ),
    # A session has a row when it starts and another when it ends: the last one holds.
    "sessions": Table().with_columns(
        **RANK, session=INT32, thread_level=REMARK, start_ns=INT64, end_ns=INT64, info=REMARK
    ),
    "psets": Table().with_columns(
        **RANK,
        session=INT32,
        name=required(TEXT),
        size=INT32,
        members=INT32_LIST,
        info=REMARK,
        first_seen_ns=TIME,
        # If this is set, it has the `members`.
        member_list=optional(INT32),
    ),
    "member_lists": Table(Reporter.HUB).with_columns(
        member_list=required(INT32), members=required(INT32_LIST)
    ),
    **CHECK_TABLES,
}
