"""Turns the batches of all relays into the recording's tables."""

from typing import Any

import numpy as np
import polars as pl

from mpiscope.collect import sources, wire
from mpiscope.collect.numbering import Numbering, Translation
from mpiscope.probe import files
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

_NULLS = {
    **dict.fromkeys(("peer", "tag", "waiter", "function"), -1),
    **dict.fromkeys(("comm", "ordinal", "request"), 0),
    **dict.fromkeys(("total_ns", "max_ns", "posted_ns", "polled_ns"), wire.NO_TIME),
}
_RUNNING = ("starting", "computing", "in_mpi", "idle", "failed")


def _from_rows(table: str, rows: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.from_dicts(rows, schema=TABLES[table].columns, strict=False)


def _expand(runs: list[tuple[int, int, int]]) -> list[int | None]:
    ranks = [first + index * step for first, count, step in runs for index in range(count)]
    return [rank if rank >= 0 else None for rank in ranks]


class Node:
    """What the hub keeps of one relay."""

    def __init__(self) -> None:
        self.numbers = {"site": Translation(), "context": Translation(-1), "comm": Translation()}
        self.site_count = self.context_count = 0
        self.latest: dict[str, pl.DataFrame] = {}
        self.reachable = True

    def frame(self, table: str, part: wire.Rows) -> pl.DataFrame:
        schema = TABLES[table].columns
        frames = []
        if part.rows or not part.columns:
            for name in self.numbers.keys() & schema.keys():
                for row in part.rows:
                    if row.get(name):
                        row[name] = self.numbers[name].one(row[name])
            frames.append(_from_rows(table, part.rows))
        if part.columns:
            series = [self._series(name, part.columns[name], schema[name]) for name in schema]
            frames.append(pl.DataFrame(series))
        return pl.concat(frames) if len(frames) > 1 else frames[0]

    def _series(self, name: str, column: wire.Column, dtype: pl.DataType) -> pl.Series:
        values = np.frombuffer(column.data, column.dtype)
        if name in self.numbers:
            shared = self.numbers[name].many(values)
            values = np.where(values < 0, values, shared) if name == "context" else shared
        series = pl.Series(name, values)
        if name in _NULLS and (absent := values == _NULLS[name]).any():
            series = series.zip_with(pl.Series(~absent), series.clear(1))
        return series.cast(dtype)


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
        self._define(node, batch)
        for table, part in batch.appended.items():
            if table == "catalog":
                part.rows = [row for row in part.rows if self._is_new_in_catalog(row)]
            self._writer.append(table, node.frame(table, part))
        for table, part in batch.latest.items():
            node.latest[table] = node.frame(table, part)
            self._changed.add(table)
        if self.size is None:
            self.size = batch.info.get("size")
        self._writer.update_info(batch.info)

    def _is_new_in_catalog(self, row: dict[str, Any]) -> bool:
        key = tuple(row.get(name) for name in ("kind", "name", "var_class", "provider"))
        new = key not in self._catalog
        self._catalog.add(key)
        return new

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
            facts = wire.fields(comm) | {"parent": node.numbers["comm"].one(comm.parent)}
            del facts["number"]
            node.numbers["comm"].define(comm.number, self._numbering.comm(new, **facts).number)
        comms = [
            wire.fields(comm)
            | {
                "comm": comm.number,
                "parent": comm.parent or None,
                "members": _expand(comm.members),
                "remote": None if comm.remote is None else _expand(comm.remote),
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
        frames = []
        for node in self.nodes:
            if (ranks := node.latest.get("ranks")) is not None:
                lost = pl.when(pl.col("state").is_in(_RUNNING[:-1])).then(pl.lit("unreachable"))
                unreachable = lost.otherwise("state").alias("state")
                frames.append(ranks if node.reachable else ranks.with_columns(unreachable))
        seen = {
            rank
            for frame in frames
            for generation, rank in zip(frame["generation"], frame["rank"], strict=True)
            if generation == self.generation
        }
        # A job of which no rank has come may not be an MPI job at all.
        if unseen := [rank for rank in range(self.size or 0) if seen and rank not in seen]:
            rest = {
                "generation": self.generation,
                "state": "unreachable" if closing else "starting",
            }
            frames.append(_from_rows("ranks", [rest | {"rank": rank} for rank in unseen]))
        return pl.concat(frames)

    def publish(self, closing: bool = False) -> None:
        """Hands the tables of the present to the writer."""
        for table in self._changed | ({"ranks"} if closing else set()):
            frames = [node.latest[table] for node in self.nodes if table in node.latest]
            if frames:
                whole = self._ranks(closing) if table == "ranks" else pl.concat(frames)
                self._writer.replace(table, whole)
        self._changed = set()
