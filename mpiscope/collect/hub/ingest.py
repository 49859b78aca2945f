"""Turns the batches of all relays into the recording's tables."""

from typing import Any, TypeVar

import numpy as np
import polars as pl
from msgspec.structs import asdict, replace

from mpiscope.collect.hub.unpack import BadBatchError, NodeTables
from mpiscope.collect.kept_sources import KeptSources
from mpiscope.collect.naming.texts import Text
from mpiscope.collect.numbering import Numbering
from mpiscope.probe import files
from mpiscope.protocol import wire
from mpiscope.protocol.batch import Batch, Frame, SiteDefinition
from mpiscope.recording import Row
from mpiscope.recording.schema import TABLES
from mpiscope.recording.table import Reporter
from mpiscope.recording.writer import Writer

# States that turn into "unreachable" with their node. A failed engine runs on, but keeps its state.
_NEEDS_CONTACT = ("starting", "computing", "in_mpi", "idle")
_RUNNING = (*_NEEDS_CONTACT, "failed")
_KEY = ["generation", "rank"]

Place = TypeVar("Place", Frame, SiteDefinition)


def _from_rows(table: str, rows: list[Row]) -> pl.DataFrame:
    return pl.from_dicts(rows, schema=TABLES[table].columns, strict=False)


def _members(ranges: list[wire.RankRange]) -> list[int | None]:
    return [rank if 0 <= rank < wire.MOST_RANKS else None for rank in wire.expand(ranges)]


class Ingester:
    def __init__(self, writer: Writer, size: int | None) -> None:
        self.size = size
        self.generation = 0
        self._nodes: list[NodeTables] = []
        # The cells of the client's own notebook, where applied functions come from.
        self.sources: dict[str, tuple[str, str]] = {}
        self._kept_sources = KeptSources()
        self._numbering = Numbering()
        self._catalog: set[tuple[str | None, ...]] = set()
        self.write_to(writer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}

    def write_to(self, writer: Writer) -> None:
        """Takes a new writer, which knows nothing yet of the tables of the present."""
        self._writer = writer
        self._changed = {table for node in self._nodes for table in node.latest}
        if not writer.has_rows("functions"):
            plain = [each._asdict() for each in files.functions() if each.symbol == each.name]
            writer.append("functions", _from_rows("functions", plain))

    def add_node(self) -> NodeTables:
        self._nodes.append(NodeTables(len(self._nodes)))
        return self._nodes[-1]

    def ingest(self, node: NodeTables, batch: Batch) -> None:
        """Takes all of the batch or, if this raises, none of its rows."""
        self._define(node, batch)
        for parts, latest in ((batch.appended, False), (batch.latest, True)):
            for table in parts:
                policy = TABLES.get(table)
                if policy is None or policy.reporter is Reporter.HUB or policy.latest != latest:
                    raise BadBatchError(f"there is no such table as {table[:40]!r}")
        appended = {table: node.unpack(table, part) for table, part in batch.appended.items()}
        present = {table: node.unpack(table, part) for table, part in batch.latest.items()}
        for table, frame in appended.items():
            self._writer.append(table, self._new_in_catalog(frame) if table == "catalog" else frame)
        node.latest |= present
        self._changed |= present.keys()
        if "ranks" in present and not batch.latest["ranks"].is_delta:
            for predecessor in node.predecessors:
                self._remove_ranks(predecessor, present["ranks"].select(_KEY))
        if batch.library is not None:
            self.size = batch.library.size if self.size is None else self.size
            self._writer.update_info(asdict(batch.library))

    def _remove_ranks(self, node: NodeTables, ranks: pl.DataFrame) -> None:
        """Forgets what a dead relay last said of the ranks that its successor now reports."""
        for table, frame in node.latest.items():
            node.latest[table] = frame.join(ranks, on=_KEY, how="anti")
            self._changed.add(table)

    def _new_in_catalog(self, rows: pl.DataFrame) -> pl.DataFrame:
        new = []
        for key in rows.select("kind", "name", "var_class", "provider").iter_rows():
            new.append(key not in self._catalog)
            self._catalog.add(key)
        return rows.filter(pl.Series(new, dtype=pl.Boolean))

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
        for comm in batch.comms:
            if comm.number > node.numbers["comm"].highest + 1:
                raise BadBatchError("a communicator is out of turn")
            facts = asdict(comm) | {"parent": node.numbers["comm"].one(comm.parent)}
            del facts["edges"]
            node.numbers["comm"].define(facts.pop("number"), self._numbering.comm(new, **facts))
            if comm.edges:
                self._numbering.edges(new, comm.generation, comm.key, comm.edges)
        comms = [
            asdict(comm)
            | {
                "comm": comm.number,
                "parent": comm.parent or None,
                "members": _members(comm.members),
                "remote": None if comm.remote is None else _members(comm.remote),
                "edge_ranks": [rank for rank, _ in comm.edges],
                "edge_neighbors": [neighbor for _, neighbor in comm.edges],
            }
            for comm in new.comms
        ]
        defined = {"paths": paths, "sites": sites, "contexts": contexts, "communicators": comms}
        for table, rows in defined.items():
            if rows:
                self._writer.append(table, _from_rows(table, rows))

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

    def set_reachable(self, node: NodeTables, reachable: bool) -> None:
        if node.reachable != reachable:
            node.reachable = reachable
            self._changed.add("ranks")

    def running_ranks(self, node: NodeTables) -> list[int]:
        ranks = node.latest.get("ranks")
        if ranks is None:
            return []
        running = (pl.col("generation") == self.generation) & pl.col("state").is_in(_RUNNING)
        return ranks.filter(running)["rank"].to_list()

    def _ranks(self, closing: bool) -> pl.DataFrame:
        """The table `ranks`, with rows also for those that no relay has reported."""
        lost = pl.when(pl.col("state").is_in(_NEEDS_CONTACT)).then(pl.lit("unreachable"))
        unreachable = lost.otherwise("state").alias("state")
        ranks = pl.concat(
            (
                frame if node.reachable else frame.with_columns(unreachable)
                for node in self._nodes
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
            frames = [node.latest[table] for node in self._nodes if table in node.latest]
            if frames:
                whole = self._ranks(closing) if table == "ranks" else pl.concat(frames)
                self._writer.replace(table, whole)
        self._changed = set()
