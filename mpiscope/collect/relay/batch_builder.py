"""A batch that a relay is putting together."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from mpiscope.collect.relay.segment import Array
from mpiscope.collect.relay.shared_rows import SharedRows
from mpiscope.protocol.batch import Batch, PackedArray, PackedRows, RankReply
from mpiscope.recording import Row

Columns = dict[str, Array]
# A rank's part of a table.
Part = Columns | list[Row]

_EMPTY = memoryview(b"")


def _join(pieces: list[Array]) -> Array:
    """One array of them all, or a single value if each only repeats that value."""
    if all(len(each) > 1 and each.strides == (0,) and each[0] == pieces[0][0] for each in pieces):
        return pieces[0][:1].copy()
    return np.concatenate(pieces) if len(pieces) > 1 else np.ascontiguousarray(pieces[0])


def pack(parts: list[Part]) -> PackedRows:
    rows = [row for part in parts if isinstance(part, list) for row in part]
    names = dict.fromkeys(name for row in rows for name in row)
    tables = [part for part in parts if isinstance(part, dict)]
    columns = {}
    for name in tables[0] if tables else ():
        joined = _join([table[name] for table in tables])
        columns[name] = PackedArray(
            joined.dtype.str, joined.data.cast("B") if len(joined) else _EMPTY
        )
    return PackedRows(columns, {name: [row.get(name) for row in rows] for name in names})


def _height(values: dict[str, list[Any]]) -> int:
    return len(next(iter(values.values())))


class DeltaEncoder:
    """Leaves out of a table of the present those columns that the hub has already."""

    def __init__(self) -> None:
        self._sent: dict[str, dict[str, list[Any]]] = {}

    def shorten(self, table: str, rows: PackedRows) -> PackedRows:
        before = self._sent.get(table)
        now = self._sent[table] = {} if rows.arrays else rows.lists
        if not before or before.keys() != now.keys() or _height(before) != _height(now):
            return rows
        return PackedRows(
            lists={name: now[name] for name in now if now[name] != before[name]}, is_delta=True
        )


class BatchBuilder:
    def __init__(
        self, now_ns: int, full: bool, loss_stage: str = "ring", most_records: float = math.inf
    ) -> None:
        self.batch = Batch(now_ns, full)
        # How many records have been read. Those beyond the most are only counted.
        self.records, self.most_records = 0, most_records
        # By generation and key, how many ranks have freed a communicator.
        self.comm_frees: Counter[tuple[int, int]] = Counter()
        # The latest tables in which some rank's part has changed.
        self.changed: set[str] = set()
        # They wait for the end of a full round, which shows what their commands have done.
        self.replies: list[RankReply] = []
        # The stage at which calls are lost that a ring has overwritten since the last reading.
        self.loss_stage = loss_stage
        self.array_bytes = 0
        self._appended: dict[str, list[Part]] = defaultdict(list)

    def append(self, table: str, part: Part) -> None:
        self._appended[table].append(part)
        if isinstance(part, dict):
            self.array_bytes += sum(column.nbytes for column in part.values())

    def without_rows(self) -> "BatchBuilder":
        """A builder that adds its definitions to this batch, and whose rows are thrown away."""
        other = BatchBuilder(self.batch.now_ns, self.batch.full)
        other.batch, other.changed = self.batch, self.changed
        return other

    def finish(self, shared: SharedRows | None = None) -> Batch:
        batch, appended = self.batch, self._appended
        for table, share in (
            {"cvars": shared.cvars, "psets": shared.psets}.items() if shared else ()
        ):
            if parts := appended.pop(table, None):
                rows = [row for part in parts if isinstance(part, list) for row in part]
                appended[table] = [share(batch, rows)]
        batch.appended = {table: pack(parts) for table, parts in appended.items()}
        batch.comm_frees = [(*key, count) for key, count in self.comm_frees.items()]
        return batch
