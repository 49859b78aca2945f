"""The tables of the present state: ranks, threads, pending operations and tool stacks."""

from mpiscope.recording.column_types import (
    BOOL,
    CALL,
    COUNT,
    INT32,
    INT32_LIST,
    INT64,
    NODE,
    OPERATION,
    RANK,
    RECORD,
    REMARK,
    TEXT,
    TEXT_LIST,
    TIME,
    UINT16,
)
from mpiscope.recording.table import Table, optional, required

STATE_TABLES: dict[str, Table] = {
    # Each rank, and what it is doing.
    "ranks": Table(latest=True).with_columns(
        **RANK,
        host=TEXT,
        node=NODE,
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
        **OPERATION,
        bytes=INT64,
        # Timed calls completed, unsuccessful polls aside.
        progress=COUNT,
        # The present run of unsuccessful polls, if any, and the time inside them.
        polling_since_ns=INT64,
        polls=INT64,
        polled_ns=COUNT,
    ),
    # Polls whose record is still gaining repeats. It moves to `records` when it is complete.
    "open_polls": Table(latest=True).with_columns(**RECORD),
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
        **RANK, **CALL, posted_ns=INT64, **OPERATION, bytes=INT64, waiter=INT32, polled_ns=INT64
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
}
