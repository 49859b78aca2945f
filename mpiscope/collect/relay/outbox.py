"""A batch that a relay is putting together."""

from collections import defaultdict
from typing import Any

import numpy as np

from mpiscope.collect.relay.segment import Array
from mpiscope.protocol.wire import Batch, Column, Reply, Rows
from mpiscope.recording import Row

Columns = dict[str, Array]
# A rank's part of a table.
Part = Columns | list[Row]

_NONE = memoryview(b"")


def _join(pieces: list[Array]) -> Array:
    if all(len(each) > 1 and each.strides == (0,) and each[0] == pieces[0][0] for each in pieces):
        return pieces[0][:1].copy()
    return np.concatenate(pieces) if len(pieces) > 1 else np.ascontiguousarray(pieces[0])


def pack(parts: list[Part]) -> Rows:
    rows = [row for part in parts if isinstance(part, list) for row in part]
    names = dict.fromkeys(name for row in rows for name in row)
    tables = [part for part in parts if isinstance(part, dict)]
    columns = {}
    for name in tables[0] if tables else ():
        joined = _join([table[name] for table in tables])
        columns[name] = Column(joined.dtype.str, joined.data.cast("B") if len(joined) else _NONE)
    return Rows(columns, {name: [row.get(name) for row in rows] for name in names})


def _height(values: dict[str, list[Any]]) -> int:
    return len(next(iter(values.values())))


class Amender:
    """Leaves out of a table of the present those columns that the hub has already."""

    def __init__(self) -> None:
        self._sent: dict[str, dict[str, list[Any]]] = {}

    def shorten(self, table: str, rows: Rows) -> Rows:
        before = self._sent.get(table)
        now = self._sent[table] = {} if rows.columns else rows.values
        if not before or before.keys() != now.keys() or _height(before) != _height(now):
            return rows
        return Rows(
            values={name: now[name] for name in now if now[name] != before[name]}, amends=True
        )


class Outbox:
    def __init__(self, now_ns: int, whole: bool, stage: str = "ring") -> None:
        self.batch = Batch(now_ns, whole)
        # The latest tables in which some rank's part has changed.
        self.changed: set[str] = set()
        # Request, rank and reply. They wait for a whole reading, which shows what they have done.
        self.replies: list[tuple[int, int, Reply]] = []
        # The stage at which calls are lost that a ring has overwritten since the last reading.
        self.stage = stage
        self.array_bytes = 0
        self._appended: dict[str, list[Part]] = defaultdict(list)

    def append(self, table: str, part: Part) -> None:
        self._appended[table].append(part)
        if isinstance(part, dict):
            self.array_bytes += sum(column.nbytes for column in part.values())

    def for_definitions(self) -> "Outbox":
        """One that shares this batch, and from which no rows are sent."""
        muted = Outbox(self.batch.now_ns, self.batch.whole)
        muted.batch, muted.changed = self.batch, self.changed
        return muted

    def close(self) -> Batch:
        self.batch.appended = {table: pack(parts) for table, parts in self._appended.items()}
        return self.batch
