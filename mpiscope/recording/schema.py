"""The tables of a recording, each with its columns and its policy.

Times are nanoseconds since the run's start. `rank` and `peer` are ranks in the job. `function`,
`site`, `path`, `context` and `comm` are numbers that hold for the whole recording, and each has a
table that defines it.
"""

from mpiscope.recording.check_schema import CHECK_TABLES
from mpiscope.recording.codes import FAMILIES, Flag, Op
from mpiscope.recording.column_types import (
    BOOL,
    CALL_IN_CONTEXT,
    COUNT,
    INSTANT,
    INT32,
    INT32_LIST,
    INT64,
    LASTING,
    NODE,
    RANK,
    RECORD,
    REMARK,
    TEXT,
    TIME,
    UINT8,
    UINT16,
    UINT64,
)
from mpiscope.recording.mpit_schema import MPIT_TABLES
from mpiscope.recording.state_schema import STATE_TABLES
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
    "records": Table(span=LASTING, loss=Loss("calls", weight="repeats")).with_columns(**RECORD),
    # What the exact counters gained since their last row. `max_ns` is set only where the row holds
    # its key's longest call so far. An untimed function has null for both durations, and its span
    # is from one look of the relay to the next.
    "totals": Table(
        span=_COVERED,
        summary=Sums(("calls", "total_ns", "sent_bytes", "received_bytes"), maximized=("max_ns",)),
    ).with_columns(
        **RANK,
        thread=INT32,
        **CALL_IN_CONTEXT,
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
    "activity": Table(span=INSTANT, summary=Samples(counters=("calls", "mpi_ns"))).with_columns(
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
    "memory": Table(span=LASTING, summary=Sums((), maximized=tuple(_MEMORY))).with_columns(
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
    "stack_samples": Table(span=LASTING, summary=Sums(("samples", "time_ns"))).with_columns(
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
    "coverage": Table(Reporter.HUB, span=LASTING, summary=Bins()).with_columns(
        rank=required(INT32),
        ranks=required(INT32),
        **CALL_IN_CONTEXT,
        start_ns=TIME,
        end_ns=TIME,
        calls=COUNT,
        mpi_ns=COUNT,
    ),
    # Regions that have ended. `index` counts the earlier runs of that name on that rank.
    "regions": Table(span=LASTING, loss=Loss("notes")).with_columns(
        **RANK,
        name=required(TEXT),
        index=COUNT,
        start_ns=TIME,
        end_ns=TIME,
        mpi_ns=INT64,
        calls=INT64,
    ),
    # `name` says what was lost: "calls" from the stream; "notes" (regions, samples); "samples" of
    # stacks; past a limit, "sites", "paths", "totals", "threads", "requests" or "channels";
    # "processes" of another job; or an event's name. Nearly every answer reads this table whole,
    # so it is short.
    "drops": Table(
        span=LASTING,
        summary=Sums(("count",)),
        most_rows=200_000,
        open_rows="open_drops",
    ).with_columns(**_DROP),
    # The calls of each thread since it was last streamed. They move to `drops` when it is again.
    "open_drops": Table(latest=True).with_columns(**_DROP),
    # From `time_ns` until its next row, times on a node are this close to the hub's clock.
    "clocks": Table().with_columns(
        host=required(TEXT), node=NODE, time_ns=TIME, uncertainty_ns=COUNT
    ),
    **STATE_TABLES,
    **MPIT_TABLES,
    **CHECK_TABLES,
}
