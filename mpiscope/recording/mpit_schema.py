"""The tables of what MPI_T and sessions show."""

from mpiscope.recording.column_types import (
    BOOL,
    COUNT,
    FLOAT64,
    INSTANT,
    INT32,
    INT32_LIST,
    INT64,
    RANK,
    REMARK,
    TEXT,
    TEXT_LIST,
    TIME,
)
from mpiscope.recording.table import Loss, Reporter, Table, optional, required

MPIT_TABLES: dict[str, Table] = {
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
    # When the executor began or ceased to follow a "pvar" or an "event". `peers` is set where a
    # pvar has an element for each rank of a communicator.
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
    "pvars": Table(span=INSTANT, loss=Loss("notes")).with_columns(
        **RANK,
        name=required(TEXT),
        var_class=REMARK,
        object=REMARK,
        element=INT32,
        time_ns=TIME,
        value=FLOAT64,
    ),
    "events": Table(span=INSTANT, loss=Loss(name=None)).with_columns(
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
}
