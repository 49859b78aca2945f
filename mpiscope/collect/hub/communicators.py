"""Numbers the communicators of all relays, and forgets those that every member has freed."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import polars as pl
from msgspec.structs import asdict

from mpiscope.collect.numbering import CommNumbering, RunTranslation, Translation
from mpiscope.collect.unpack import BadBatchError
from mpiscope.protocol import wire
from mpiscope.protocol.batch import Batch, CommDefinition
from mpiscope.recording import Row

_Key = tuple[int, int]

# A key may come again soon: a communicator can be made anew from the same group and tag.
_REMEMBERED = 1024


class Communicators:
    """One that is forgotten is looked up in the recording if a relay names it again."""

    def __init__(self) -> None:
        self._numbering = CommNumbering()
        self._frees: Counter[_Key] = Counter()
        self._gone: OrderedDict[_Key, None] = OrderedDict()
        self._has_forgotten = False

    def define(
        self,
        numbers: Translation | RunTranslation,
        batch: Batch,
        recorded: Callable[[pl.Expr], pl.DataFrame],
    ) -> list[Row]:
        """The new rows of `communicators`. `numbers` are the relay's, and gain its new ones."""
        new = Batch()
        # A relay that takes over reads its ranks' definitions from the beginning.
        old = (each for each in batch.comms if batch.resumed or each.number <= numbers.highest)
        unknown = {(each.generation, each.key) for each in old} - self._numbering.known.keys()
        if unknown and self._has_forgotten:
            self._recall(unknown, recorded)
        for comm in batch.comms:
            if comm.number > numbers.highest + 1:
                raise BadBatchError("a communicator is out of turn")
            facts = asdict(comm) | {"parent": numbers.one(comm.parent)}
            del facts["edges"]
            numbers.define(facts.pop("number"), self._numbering.comm(new, **facts))
            if comm.edges:
                self._numbering.edges(new, comm.generation, comm.key, comm.edges)
        for generation, key, count in batch.comm_frees:
            self._count_frees((generation, key), count)
        while len(self._gone) > _REMEMBERED:
            del self._numbering.known[self._gone.popitem(last=False)[0]]
            self._has_forgotten = True
        return list(map(_row, new.comms))

    def _count_frees(self, key: _Key, count: int) -> None:
        if (comm := self._numbering.known.get(key)) is not None and key not in self._gone:
            self._frees[key] += count
            if self._frees[key] >= sum(each[1] for each in (*comm.members, *(comm.remote or ()))):
                del self._frees[key]
                self._gone[key] = None

    def _recall(self, keys: set[_Key], recorded: Callable[[pl.Expr], pl.DataFrame]) -> None:
        wanted = pl.col("key").is_in(pl.Series([key for _, key in keys], dtype=pl.UInt64).implode())
        # While a new hub reads the journal, the recording is ahead of it.
        rows = recorded(wanted & (pl.col("comm") <= self._numbering.count))
        for row in rows.unique("comm", keep="last").to_dicts():
            if (key := (row["generation"], row["key"])) in keys:
                self._numbering.known[key], self._gone[key] = _definition(row), None


def _row(comm: CommDefinition) -> Row:
    return asdict(comm) | {
        "comm": comm.number,
        "parent": comm.parent or None,
        "members": members_of(comm.members),
        "remote": None if comm.remote is None else members_of(comm.remote),
        "edge_ranks": [rank for rank, _ in comm.edges],
        "edge_neighbors": [neighbor for _, neighbor in comm.edges],
    }


def _definition(row: Row) -> CommDefinition:
    facts: dict[str, Any] = {
        name: row[name] for name in CommDefinition.__struct_fields__ if name in row
    }
    facts |= {"parent": row["parent"] or 0, "members": wire.ranges_of(row["members"])}
    facts["remote"] = row["remote"] and wire.ranges_of(row["remote"])
    return CommDefinition(row["comm"], **facts)


def members_of(ranges: list[wire.RankRange]) -> list[int | None]:
    return [rank if 0 <= rank < wire.MOST_RANKS else None for rank in wire.expand(ranges)]
