"""The kinds of column that tables share."""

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
