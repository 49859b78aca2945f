"""A batch that a relay is putting together."""

from collections import defaultdict
from typing import Any

import numpy as np

from mpiscope.collect.segment import Array
from mpiscope.collect.wire import Batch, Column, Rows

Columns = dict[str, Array]
Row = dict[str, Any]
# A rank's part of a table.
Part = Columns | list[Row]


def pack(parts: list[Part]) -> Rows:
    rows = [row for part in parts if isinstance(part, list) for row in part]
    tables = [part for part in parts if isinstance(part, dict)]
    columns = {}
    for name in tables[0] if tables else ():
        pieces = [table[name] for table in tables]
        joined = np.concatenate(pieces) if len(pieces) > 1 else np.ascontiguousarray(pieces[0])
        columns[name] = Column(joined.dtype.str, joined.data.cast("B") if len(joined) else _NONE)
    return Rows(columns, rows)


_NONE = memoryview(b"")


class Outbox:
    def __init__(self, now_ns: int, whole: bool) -> None:
        self.batch = Batch(now_ns, whole)
        # The latest tables in which some rank's part has changed.
        self.changed: set[str] = set()
        self._appended: dict[str, list[Part]] = defaultdict(list)

    def append(self, table: str, part: Part) -> None:
        self._appended[table].append(part)

    def close(self) -> Batch:
        self.batch.appended = {table: pack(parts) for table, parts in self._appended.items()}
        return self.batch
