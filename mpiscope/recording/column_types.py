"""The kinds and the groups of columns that tables share."""

from mpiscope.recording.table import Column, optional, required

BOOL, TEXT, FLOAT64 = Column("Boolean"), Column("String"), Column("Float64")
UINT8, UINT16, UINT64 = Column("UInt8"), Column("UInt16"), Column("UInt64")
INT32, INT64 = Column("Int32"), Column("Int64")
INT32_LIST, INT64_LIST = Column("Int32", is_list=True), Column("Int64", is_list=True)
TEXT_LIST = Column("String", is_list=True)
# A time or an amount that every row has, and a text that only describes its row.
TIME, COUNT, REMARK = required(INT64), required(INT64), optional(TEXT)

RANK = {"generation": required(INT32), "rank": required(INT32)}
# The function that a row is about, and the line that called it.
CALL = {"function": UINT16, "site": INT32}
# The columns that give the span of a row which lasts, and of one which does not.
LASTING, INSTANT = ("start_ns", "end_ns"), ("time_ns", "time_ns")

# Tells apart nodes with one host name. The hub numbers each relay, and one that takes over from
# another keeps its number. Where it is null, the host name alone stands for the node.
NODE = optional(INT32)
# As CALL where every row has one, with the regions that were open.
CALL_IN_CONTEXT = {"function": required(UINT16), "site": INT32, "context": INT32}

OPERATION = {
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
RECORD = {
    **RANK,
    "thread": required(INT32),
    # How many calls this thread gave to the stream before this one.
    "seq": COUNT,
    **CALL_IN_CONTEXT,
    "start_ns": TIME,
    "end_ns": TIME,
    "repeats": COUNT,
    **OPERATION | {"op": required(UINT8), "flags": required(UINT16)},
    "sent_bytes": INT64,
    "received_bytes": INT64,
    # The size of the buffer where a receive POSTS or COMPLETES; else 0.
    "capacity_bytes": optional(INT64),
    # The part of a POLL row's span that lay between the polls; else 0.
    "outside_ns": INT64,
    # The MPI error class: 0 is success.
    "error": INT32,
}
