"""The tables from which wrong data, leaks and crashes are found. None depends on the stream."""

from mpiscope.recording.column_types import (
    BOOL,
    CALL,
    COUNT,
    INT32,
    INT64,
    INT64_LIST,
    RANK,
    REMARK,
    TEXT,
    TEXT_LIST,
    TIME,
    UINT8,
)
from mpiscope.recording.table import Table, required

CHECK_TABLES: dict[str, Table] = {
    # What a line declared of a message or a collective, from `time_ns` on. Each rank numbers its
    # own. A side is null where the standard makes it insignificant. Its lists have one item, or one
    # for each member. A type is a sequence that repeats, as in "MPI_INT:4:2,MPI_DOUBLE:8:1", with
    # the size and the count of each run, and is empty if unknown. A collective's bytes are those of
    # one block, or -1 for some. A message's are cut at twice those of its sequence. A layout is an
    # array's order and shape, as in "F3x4".
    "signatures": Table().with_columns(
        **RANK,
        signature=required(INT32),
        **CALL,
        op=required(UINT8),
        time_ns=TIME,
        root=INT32,
        reduction=TEXT,
        send_types=TEXT_LIST,
        send_bytes=INT64_LIST,
        send_layout=TEXT,
        receive_types=TEXT_LIST,
        receive_bytes=INT64_LIST,
        receive_layout=TEXT,
    ),
    # `count` ordinals of a channel, or of a communicator's collectives, had a signature. They
    # include `first` and `last`, and any two differ by a multiple of `stride`. The collective calls
    # on a file or a window have as their `tag` the ordinal of the collective that made it.
    "signature_uses": Table(latest=True).with_columns(
        **RANK,
        signature=required(INT32),
        comm=INT32,
        peer=INT32,
        tag=INT32,
        first=COUNT,
        last=COUNT,
        count=COUNT,
        stride=COUNT,
    ),
    # A `Problem` that a rank has found on one line. All but `count` is of the first time. A failed
    # call has the name of its `error` class, its `arguments` as "name=value", and MPI's own `text`.
    "faults": Table(latest=True).with_columns(
        **RANK,
        problem=required(TEXT),
        **CALL,
        other_function=CALL["function"],
        other_site=INT32,
        comm=INT32,
        count=COUNT,
        time_ns=TIME,
        value=INT64,
        other_value=INT64,
        error=TEXT,
        arguments=TEXT_LIST,
        text=REMARK,
    ),
    # The name of each number but 0 that `error` has in a rank's records, which depends on its ABI.
    # Where a recording has no row, the number is that of the `abi` in its info.
    "error_classes": Table().with_columns(
        **RANK, error=required(INT32), error_class=required(TEXT)
    ),
    # The objects that a line has made since `time_ns`, and how many of them are not freed. The
    # `kind` "pending request" has only those that nothing has waited for in a while, if many.
    "objects": Table(latest=True).with_columns(
        **RANK, kind=required(TEXT), **CALL, time_ns=TIME, made=INT64, live=COUNT
    ),
    # The farthest access to `peer`'s part of a window, which ends `bytes` after its `displacement`.
    # A row with no peer has the rank's own size, and its unit as the displacement. A window is
    # known by the `ordinal` of the collective that made it.
    "window_reaches": Table(latest=True).with_columns(
        **RANK,
        comm=INT32,
        ordinal=INT64,
        peer=INT32,
        **CALL,
        time_ns=TIME,
        displacement=COUNT,
        bytes=COUNT,
    ),
    # How a rank ended, unless it finalized MPI and exited. `cause` is a `Cause`, and `code` its
    # signal or status. The call is the one that was in flight, and `path` the stack. For an unknown
    # cause, `time_ns` is when the process was seen to be gone, in the true order on each node.
    "endings": Table().with_columns(
        **RANK,
        cause=required(TEXT),
        time_ns=TIME,
        code=INT32,
        address=INT64,
        **CALL,
        arguments=TEXT_LIST,
        path=INT32,
        # MPI was initialized, and not finalized.
        mpi_up=BOOL,
        # It was an engine, and one that was being stopped on purpose.
        engine=BOOL,
        expected=BOOL,
        # "cgroup" or "node", if the kernel has just killed a process there for lack of memory.
        oom_kill=TEXT,
    ),
}
