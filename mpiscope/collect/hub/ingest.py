"""Turns the batches of all relays into the recording's tables."""

from collections import defaultdict
from typing import Any, TypeVar

import polars as pl
from msgspec.structs import asdict, replace

from mpiscope.collect.hub.communicators import Communicators, members_of
from mpiscope.collect.hub.present import NodeTables, Present
from mpiscope.collect.kept_sources import KeptSources
from mpiscope.collect.naming.texts import Text
from mpiscope.collect.numbering import CvarLists, Numbering
from mpiscope.collect.unpack import BadBatchError, Rows, Unpacker, join
from mpiscope.probe import files
from mpiscope.protocol import wire
from mpiscope.protocol.batch import Batch, CvarValues, Frame, SiteDefinition
from mpiscope.recording import Row
from mpiscope.recording.manifest import Chunk
from mpiscope.recording.schema import TABLES
from mpiscope.recording.table import Reporter
from mpiscope.recording.writer import Writer

_CATALOG_KEY = ("kind", "name", "var_class", "provider")

Place = TypeVar("Place", Frame, SiteDefinition)


def _from_rows(table: str, rows: list[Row]) -> pl.DataFrame:
    return pl.from_dicts(rows, schema=TABLES[table].columns, strict=False)


def _by_column(names: tuple[str, ...], rows: list[tuple[Any, ...]]) -> Rows:
    return Rows(len(rows), dict(zip(names, map(list, zip(*rows, strict=True)), strict=False)))


class Ingester:
    """The rows of batches wait here until `publish`."""

    def __init__(self, writer: Writer, size: int | None) -> None:
        self.size = size
        self.generation = 0
        self.present = Present()
        # The cells of the client's own notebook, where applied functions come from.
        self.sources: dict[str, tuple[str, str]] = {}
        self._kept_sources = KeptSources()
        self._numbering, self._communicators = Numbering(), Communicators()
        self._cvar_lists = CvarLists()
        self._member_lists: dict[tuple[wire.RankRange, ...], int] = {}
        self._catalog: set[tuple[str | None, ...]] = set()
        self._appended: dict[str, list[Rows]] = defaultdict(list)
        # The nodes of which records wait for the next commit.
        self._with_records: set[NodeTables] = set()
        self.write_to(writer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}

    def write_to(self, writer: Writer) -> None:
        self._writer = writer
        if not writer.has_rows("functions"):
            plain = [each._asdict() for each in files.functions() if each.symbol == each.name]
            writer.append("functions", _from_rows("functions", plain))

    def add_node(self) -> NodeTables:
        self.present.nodes.append(node := NodeTables(len(self.present.nodes)))
        return node

    def ingest(self, node: NodeTables, batch: Batch, written: Chunk | None = None) -> None:
        """Takes all of the batch or, if this raises, none of its rows. `written` is its chunk."""
        self._define(node, batch)
        for parts, latest in ((batch.appended, False), (batch.latest, True)):
            for table in parts:
                policy = TABLES.get(table)
                if policy is None or policy.reporter is Reporter.HUB or policy.latest != latest:
                    raise BadBatchError(f"there is no such table as {table[:40]!r}")
        appended = self._cvar_rows(node, batch)
        appended += [(table, node.unpack(table, part)) for table, part in batch.appended.items()]
        present = {table: node.unpack(table, part) for table, part in batch.latest.items()}
        if batch.written is not None and written is not None:
            appended.append(("coverage", Unpacker({}).unpack("coverage", batch.written.coverage)))
            self._adopt(node, written)
        for table, rows in appended:
            self._appended[table].append(self._new_in_catalog(rows) if table == "catalog" else rows)
        if "records" in batch.appended:
            self._with_records.add(node)
        for table, rows in present.items():
            self.present.update(node, table, rows, batch.latest[table].is_delta)
        if "ranks" in present and not batch.latest["ranks"].is_delta:
            self.present.take_over(node)
        if batch.library is not None:
            self.size = batch.library.size if self.size is None else self.size
            self._writer.update_info(asdict(batch.library))

    def _adopt(self, node: NodeTables, chunk: Chunk) -> None:
        """Each thread's records stay in their order, whichever way they come."""
        if after_rows := node in self._with_records:
            self._writer.append("records", join("records", self._appended.pop("records")))
            self._with_records.clear()
        self._writer.adopt(chunk, after_rows)

    def _cvar_rows(self, node: NodeTables, batch: Batch) -> list[tuple[str, Rows]]:
        readings: list[tuple[Any, ...]] = []
        differing: list[tuple[Any, ...]] = []
        for reading in batch.cvar_readings:
            number, changes = node.cvar_lists[reading.cvar_list - 1]
            who = reading.generation, reading.rank, reading.time_ns
            readings.append((*who, number))
            differing += [(*who, *each) for each in (changes | reading.changes).items()]
        tables = {"cvar_readings": readings, "cvars": differing}
        return [
            (table, _by_column(tuple(TABLES[table].fields), rows))
            for table, rows in tables.items()
            if rows
        ]

    def _new_in_catalog(self, rows: Rows) -> Rows:
        new, absent = [], [None] * rows.height
        for place, key in enumerate(
            zip(*(rows.columns.get(name, absent) for name in _CATALOG_KEY), strict=True)
        ):
            if key not in self._catalog:
                new.append(place)
                self._catalog.add(key)
        return rows.only(new)

    def _define(self, node: NodeTables, batch: Batch) -> None:
        """Gives the relay's new definitions the recording's numbers."""
        new = Batch()
        paths, sites, contexts = [], [], []
        for file, text in batch.sources:
            self._keep_source(file, text)
        for path in batch.paths:
            parent, frame = node.numbers["path"].one(path.parent), self._in_client_cell(path.frame)
            number = self._numbering.path(new, [frame], parent)
            node.numbers["path"].define(node.numbers["path"].highest + 1, number)
            if new.paths:
                paths.append({"path": number, "parent": parent, **asdict(new.paths.pop().frame)})
        for site in batch.sites:
            site = replace(self._in_client_cell(site), path=node.numbers["path"].one(site.path))
            number = self._numbering.site(new, site)
            node.numbers["site"].define(node.numbers["site"].highest + 1, number)
            if new.sites:
                sites.append({"site": number, **asdict(new.sites.pop())})
        for names in batch.contexts:
            number = self._numbering.context(new, names)
            node.numbers["context"].define(node.numbers["context"].highest + 1, number)
            if new.contexts:
                contexts += [{"context": number, "name": name} for name in new.contexts.pop()]
        comms = self._communicators.define(
            node.numbers["comm"], batch, lambda where: self._writer.read("communicators", where)
        )
        defined = {"paths": paths, "sites": sites, "contexts": contexts, "communicators": comms}
        defined["member_lists"] = self._define_member_lists(node, batch)
        defined["cvar_lists"] = self._define_cvar_lists(node, batch)
        for table, rows in defined.items():
            if rows:
                self._writer.append(table, _from_rows(table, rows))

    def _define_member_lists(self, node: NodeTables, batch: Batch) -> list[Row]:
        rows, numbers = [], node.numbers["member_list"]
        for ranges in batch.member_lists:
            if (key := tuple(ranges)) not in self._member_lists:
                self._member_lists[key] = number = len(self._member_lists) + 1
                rows.append({"member_list": number, "members": members_of(ranges)})
            numbers.define(numbers.highest + 1, self._member_lists[key])
        return rows

    def _define_cvar_lists(self, node: NodeTables, batch: Batch) -> list[Row]:
        rows = []
        for values in batch.cvar_lists:
            new: list[CvarValues] = []
            number, changes = self._cvar_lists.split(values, new)
            node.cvar_lists.append((number, changes))
            if new:
                rows += [
                    {"cvar_list": number, "name": name, "value": value}
                    for name, value in values.items()
                ]
        return rows

    def _in_client_cell(self, place: Place) -> Place:
        """Gives a line of the client's own notebook its cell's label and its code."""
        if place.file not in self.sources:
            return place
        label, text = self.sources[place.file][0], Text(self.sources[place.file][1])
        self._keep_source(label, "\n".join(text.lines))
        return replace(place, file=label, code=text.line(place.line))

    def _keep_source(self, file: str, text: str) -> None:
        if self._kept_sources.admit(file, text):
            self._writer.append("sources", _from_rows("sources", [{"file": file, "text": text}]))

    def discard_uncommitted(self) -> None:
        self._appended.clear()
        self._with_records.clear()
        self._writer.discard_uncommitted()

    def publish(self, closing: bool = False) -> None:
        """Hands the new rows and the tables of the present to the writer."""
        for table, parts in self._appended.items():
            self._writer.append(table, join(table, parts))
        self._appended.clear()
        self._with_records.clear()
        for table, whole in self.present.changes(self.generation, self.size or 0, closing):
            self._writer.replace(table, whole)
