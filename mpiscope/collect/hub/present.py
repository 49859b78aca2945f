"""The tables of the present: each node's part of them, and the whole."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from mpiscope.collect.unpack import BadBatchError, Rows, Unpacker, join_columns, new_numbers
from mpiscope.protocol.batch import CvarValues, PackedRows
from mpiscope.recording import chunks
from mpiscope.recording.schema import TABLES

# States that turn into "unreachable" with their node. A failed engine runs on, but keeps its state.
_NEEDS_CONTACT = ("starting", "computing", "in_mpi", "idle")
_RUNNING = (*_NEEDS_CONTACT, "failed")


class NodeTables(Unpacker):
    """One relay's numbers, and its part of each table of the present."""

    def __init__(self, number: int) -> None:
        super().__init__(new_numbers())
        # What the column `node` has in its rows.
        self.number = number
        self.latest: dict[str, Rows] = {}
        self.reachable = True
        # Those of dead relays whose ranks this one takes over.
        self.predecessors: set[NodeTables] = set()
        # For each of the relay's lists of cvars: the recording's, and where the two differ.
        self.cvar_lists: list[tuple[int, CvarValues]] = []

    def unpack(self, table: str, part: PackedRows) -> Rows:
        """Of a delta, only the columns that have changed."""
        rows = super().unpack(table, part)
        if part.is_delta:
            if rows.columns and rows.height != self.latest[table].height:
                raise BadBatchError("its columns differ in length")
            return Rows(self.latest[table].height, rows.columns)
        if "node" in TABLES[table].fields:
            rows.columns["node"] = [self.number] * rows.height
        return rows

    def running_ranks(self, generation: int) -> list[int]:
        ranks = self.latest.get("ranks", Rows(0, {}))
        rows = zip(_keys(ranks), ranks.columns.get("state", ()), strict=False)
        return [rank for (of, rank), state in rows if of == generation and state in _RUNNING]


def _keys(rows: Rows) -> list[tuple[int, int]]:
    absent = [None] * rows.height
    return list(
        zip(*(rows.columns.get(key, absent) for key in ("generation", "rank")), strict=True)
    )


class Present:
    """It keeps each table's columns, and joins anew only those that some node has changed."""

    def __init__(self) -> None:
        self.nodes: list[NodeTables] = []
        self._columns: dict[str, dict[str, pl.Series]] = defaultdict(dict)
        self._changed: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A new hub has a new writer, to which all is new."""
        every = {table for node in self.nodes for table in node.latest}
        return vars(self) | {"_columns": defaultdict(dict), "_changed": every}

    def update(self, node: NodeTables, table: str, rows: Rows, is_delta: bool) -> None:
        self._changed.add(table)
        if is_delta:
            node.latest[table].columns.update(rows.columns)
            for name in rows.columns:
                self._columns[table].pop(name, None)
        else:
            node.latest[table] = rows
            self._columns[table].clear()

    def take_over(self, node: NodeTables) -> None:
        """Forgets what dead relays last said of the ranks that their successor now reports."""
        for predecessor in node.predecessors:
            taken = set(_keys(node.latest["ranks"]))
            for table, rows in predecessor.latest.items():
                kept = [place for place, key in enumerate(_keys(rows)) if key not in taken]
                self.update(predecessor, table, rows.only(kept), is_delta=False)

    def set_reachable(self, node: NodeTables, reachable: bool) -> None:
        if node.reachable != reachable:
            node.reachable = reachable
            self._changed.add("ranks")

    def changes(
        self, generation: int, size: int, closing: bool
    ) -> Iterator[tuple[str, pl.DataFrame]]:
        """Each table that has changed since this was last asked, whole."""
        changed, self._changed = self._changed | ({"ranks"} if closing else set()), set()
        for table in changed:
            if parts := [node.latest[table] for node in self.nodes if table in node.latest]:
                columns, fields = self._columns[table], TABLES[table].fields
                columns |= join_columns(table, parts, fields.keys() - columns.keys())
                whole = pl.DataFrame([columns[name] for name in fields])
                if table == "ranks":
                    whole = _with_unseen(self._with_contact(whole), generation, size, closing)
                yield table, whole

    def _with_contact(self, ranks: pl.DataFrame) -> pl.DataFrame:
        nodes = [node for node in self.nodes if "ranks" in node.latest]
        if all(node.reachable for node in nodes):
            return ranks
        heights = [node.latest["ranks"].height for node in nodes]
        silent = pl.Series(np.repeat([not node.reachable for node in nodes], heights))
        lost = pl.when(pl.col("state").is_in(_NEEDS_CONTACT) & silent).then(pl.lit("unreachable"))
        return ranks.with_columns(state=lost.otherwise("state"))


def _with_unseen(ranks: pl.DataFrame, generation: int, size: int, closing: bool) -> pl.DataFrame:
    """With rows also for the ranks that no relay has reported."""
    seen = ranks["rank"].filter(ranks["generation"] == generation)
    # A job of which no rank has come may not be an MPI job at all.
    if seen.is_empty() or (seen < size).sum() == size:
        return ranks
    unseen = pl.DataFrame({"rank": np.setdiff1d(np.arange(size), seen.to_numpy())}).with_columns(
        generation=generation, state=pl.lit("unreachable" if closing else "starting")
    )
    return pl.concat([ranks, chunks.conform(unseen, TABLES["ranks"].columns)])
