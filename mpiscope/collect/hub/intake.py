"""Turns the batches of all relays into the recording's tables."""

import functools
from typing import Any

import numpy as np
import polars as pl

from mpiscope.collect import sources
from mpiscope.collect.relay.numbering import Numbering, Translation
from mpiscope.probe import files
from mpiscope.protocol import wire
from mpiscope.recording.schema import SUMMARIZED, SUMMARY, TABLES
from mpiscope.recording.writer import Writer

# What stands for null in an array on the wire.
NULLS = {
    **dict.fromkeys(("peer", "tag", "waiter", "function"), -1),
    **dict.fromkeys(("comm", "ordinal", "request"), 0),
    **dict.fromkeys(("total_ns", "max_ns", "posted_ns", "polled_ns"), wire.NO_TIME),
}
_RUNNING = ("starting", "computing", "in_mpi", "idle", "failed")
_ARRAY_TYPES = {np.dtype(code).str for code in "?bhiqBHIQ"}
# Tables that the hub fills itself.
_OWN: tuple[str, ...] = ("functions", "sites", "contexts", "communicators", "coverage")
_OWN += tuple(name + SUMMARY for name in SUMMARIZED)
_KEY = ["generation", "rank"]


class RefusedError(Exception):
    """A relay has sent what no relay of ours would."""


def _from_rows(table: str, rows: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.from_dicts(rows, schema=TABLES[table].columns, strict=False)


@functools.lru_cache(maxsize=64)
def _repeated(name: str, value: int | None, count: int) -> pl.Series:
    return pl.Series(name, [value], TABLES["records"].columns[name]).new_from_index(0, count)


def _members(runs: wire.Runs) -> list[int | None]:
    return [rank if 0 <= rank < wire.MOST_RANKS else None for rank in wire.expand(runs)]


class Node:
    """What the recording needs to know of one relay."""

    def __init__(self) -> None:
        self.numbers = {"site": Translation(), "context": Translation(-1), "comm": Translation()}
        self.site_count = self.context_count = self.comm_count = 0
        self.latest: dict[str, pl.DataFrame] = {}
        self.reachable = True
        # Dead relays whose ranks this one takes over.
        self.predecessors: set[Node] = set()

    def frame(self, table: str, part: wire.Rows) -> pl.DataFrame:
        schema = TABLES[table].columns
        if part.columns:
            # In records, a single value stands for that value in every row.
            height = len(part.columns["start_ns"].data) // 8 if table == "records" else None
            return pl.DataFrame(
                [self._array(name, part.columns[name], schema[name], height) for name in schema]
            )
        if table == "records":
            raise RefusedError("records must come as arrays")
        given = [
            self._list(name, part.values[name], schema[name])
            for name in part.values
            if name in schema
        ]
        if part.amends:
            before = self.latest[table]
            if any(len(series) != before.height for series in given):
                raise RefusedError("its columns differ in length")
            columns = {series.name: series for series in (*before.get_columns(), *given)}
            return pl.DataFrame(list(columns.values()))
        columns = {series.name: series for series in given}
        height = len(given[0]) if given else 0
        return pl.DataFrame(
            [
                columns[name] if name in columns else pl.Series(name, [None] * height, dtype)
                for name, dtype in schema.items()
            ]
        )

    def _list(self, name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
        if name in self.numbers:
            values = [number and self.numbers[name].one(number) for number in values]
        series = pl.Series(name, values, dtype, strict=False)
        return series if series.dtype == dtype else series.cast(dtype)

    def _array(
        self, name: str, column: wire.Column, dtype: pl.DataType, height: int | None
    ) -> pl.Series:
        if column.dtype not in _ARRAY_TYPES:
            raise RefusedError(f"the column {name} is not of whole numbers")
        values = np.frombuffer(column.data, column.dtype)
        if name in self.numbers:
            shared = self.numbers[name].many(values)
            values = np.where(values < 0, values, shared) if name == "context" else shared
        if height is not None and len(values) == 1:
            value = int(values[0])
            capacity = 1 << (height - 1).bit_length()
            return _repeated(name, None if value == NULLS.get(name) else value, capacity)[:height]
        series = pl.Series(name, values)
        if name in NULLS and (absent := values == NULLS[name]).any():
            series.scatter(np.flatnonzero(absent).astype(np.uint32), None)
        return series if series.dtype == dtype else series.cast(dtype)


class Intake:
    def __init__(self, writer: Writer, size: int | None) -> None:
        self._writer = writer
        self.size = size
        self.generation = 0
        self.nodes: list[Node] = []
        # The cells of the client's own notebook, where applied functions come from.
        self.sources: dict[str, tuple[str, str]] = {}
        self._numbering = Numbering()
        self._catalog: set[tuple[Any, ...]] = set()
        self._changed: set[str] = set()
        plain = [each._asdict() for each in files.functions() if each.symbol == each.name]
        writer.append("functions", _from_rows("functions", plain))

    def take(self, node: Node, batch: wire.Batch) -> None:
        """All of the batch or, if this raises, none of its rows."""
        self._define(node, batch)
        for parts, latest in ((batch.appended, False), (batch.latest, True)):
            for table in parts:
                if table in _OWN or table not in TABLES or TABLES[table].latest != latest:
                    raise RefusedError(f"there is no such table as {table[:40]!r}")
        appended = {table: node.frame(table, part) for table, part in batch.appended.items()}
        present = {table: node.frame(table, part) for table, part in batch.latest.items()}
        for table, frame in appended.items():
            self._writer.append(table, self._new_in_catalog(frame) if table == "catalog" else frame)
        node.latest |= present
        self._changed |= present.keys()
        if "ranks" in present and not batch.latest["ranks"].amends:
            for predecessor in node.predecessors:
                self._disown(predecessor, present["ranks"].select(_KEY))
        if batch.library is not None:
            self.size = batch.library.size if self.size is None else self.size
            self._writer.update_info(wire.fields(batch.library))

    def _disown(self, node: Node, ranks: pl.DataFrame) -> None:
        for table, frame in node.latest.items():
            node.latest[table] = frame.join(ranks, on=_KEY, how="anti")
            self._changed.add(table)

    def _new_in_catalog(self, rows: pl.DataFrame) -> pl.DataFrame:
        new = []
        for key in rows.select("kind", "name", "var_class", "provider").iter_rows():
            new.append(key not in self._catalog)
            self._catalog.add(key)
        return rows.filter(pl.Series(new, dtype=pl.Boolean))

    def _define(self, node: Node, batch: wire.Batch) -> None:
        new = wire.Batch()
        sites, contexts = [], []
        for site in batch.sites:
            if site.file in self.sources:
                label, text = self.sources[site.file]
                site = wire.Site(label, site.line, site.caller, sources.line_of(text, site.line))
            number = self._numbering.site(new, site)
            node.site_count += 1
            node.numbers["site"].define(node.site_count, number)
            if new.sites:
                sites.append({"site": number, **wire.fields(new.sites.pop())})
        for names in batch.contexts:
            number = self._numbering.context(new, names)
            node.context_count += 1
            node.numbers["context"].define(node.context_count, number)
            if new.contexts:
                contexts += [{"context": number, "name": name} for name in new.contexts.pop()]
        for comm in batch.comms:
            node.comm_count = max(node.comm_count, min(comm.number, node.comm_count + 1))
            members = sum(count for _, count, _ in [*comm.members, *(comm.remote or ())])
            if comm.number > node.comm_count or members > wire.MOST_RANKS:
                raise RefusedError("a communicator is out of turn, or too large")
            facts = wire.fields(comm) | {"parent": node.numbers["comm"].one(comm.parent)}
            del facts["number"]
            node.numbers["comm"].define(comm.number, self._numbering.comm(new, **facts).number)
        comms = [
            wire.fields(comm)
            | {
                "comm": comm.number,
                "parent": comm.parent or None,
                "members": _members(comm.members),
                "remote": None if comm.remote is None else _members(comm.remote),
            }
            for comm in new.comms
        ]
        for table, rows in (("sites", sites), ("contexts", contexts), ("communicators", comms)):
            if rows:
                self._writer.append(table, _from_rows(table, rows))

    def set_reachable(self, node: Node, reachable: bool) -> None:
        if node.reachable != reachable:
            node.reachable = reachable
            self._changed.add("ranks")

    def running_ranks(self, node: Node) -> list[int]:
        ranks = node.latest.get("ranks")
        if ranks is None:
            return []
        running = (pl.col("generation") == self.generation) & pl.col("state").is_in(_RUNNING)
        return ranks.filter(running)["rank"].to_list()

    def _ranks(self, closing: bool) -> pl.DataFrame:
        lost = pl.when(pl.col("state").is_in(_RUNNING[:-1])).then(pl.lit("unreachable"))
        unreachable = lost.otherwise("state").alias("state")
        ranks = pl.concat(
            (
                frame if node.reachable else frame.with_columns(unreachable)
                for node in self.nodes
                if (frame := node.latest.get("ranks")) is not None
            ),
            rechunk=True,
        )
        seen = ranks["rank"].filter(ranks["generation"] == self.generation)
        # A job of which no rank has come may not be an MPI job at all.
        if seen.is_empty() or (seen < (self.size or 0)).sum() == (self.size or 0):
            return ranks
        unseen = np.setdiff1d(np.arange(self.size or 0), seen.to_numpy())
        rest = {"generation": self.generation, "state": "unreachable" if closing else "starting"}
        rows = [rest | {"rank": rank} for rank in unseen.tolist()]
        return pl.concat([ranks, _from_rows("ranks", rows)])

    def publish(self, closing: bool = False) -> None:
        """Hands the tables of the present to the writer."""
        for table in self._changed | ({"ranks"} if closing else set()):
            frames = [node.latest[table] for node in self.nodes if table in node.latest]
            if frames:
                whole = self._ranks(closing) if table == "ranks" else pl.concat(frames)
                self._writer.replace(table, whole)
        self._changed = set()
