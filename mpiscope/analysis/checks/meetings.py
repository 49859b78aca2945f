"""Which ranks' messages and collectives have disagreed, over all channels and communicators."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from mpiscope.analysis.checks import signatures
from mpiscope.analysis.checks.calls import newest
from mpiscope.analysis.checks.ordinals import Conflict, Uses
from mpiscope.analysis.checks.signatures import Disagreement, Party, Signature
from mpiscope.analysis.matching.pairing import on_verified
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot, derived

_CHANNEL = ["comm", "source", "dest", "tag"]
_SPAN = ["first", "last", "count", "stride"]
_UNKNOWN = Signature(None, None, None, None, None, None)
_MOST_KINDS_OF_CHANNEL = 2000


class Mismatch(NamedTuple):
    """Two calls that met and disagreed. In one of data, `one` sent to `other`."""

    disagreement: Disagreement
    one: Signature
    other: Signature
    ranks: tuple[int, ...]
    other_ranks: tuple[int, ...]
    comm: int
    # On a file or a window: the ordinal of the collective that made that. Else 0.
    made_by: int
    # None in a message.
    ordinal: int | None
    time_ns: int
    times: int
    is_exact: bool
    # Mismatches with the same `origin` count the same calls, met by different members.
    origin: tuple[int, ...]


class _Cleared:
    """By communicator, file or window: the ordinals that need no second look."""

    def __init__(self) -> None:
        self.ordinals: dict[tuple[int, ...], set[int]] = defaultdict(set)


class _Contents:
    """The signatures, in which equal ones of different ranks have the same `content`."""

    def __init__(self, table: pl.DataFrame) -> None:
        lists = pl.col("^.*_(types|bytes)$").cast(pl.List(pl.String)).list.join(";")
        facts = pl.struct(lists, "function", "site", "op", "root", "reduction", "^.*_layout$")
        self.table = table.with_columns(content=facts.hash().rank("dense").cast(pl.Int64))
        self._distinct = self.table.unique("content").sort("content")
        self.signature = functools.cache(self._signature)

    def _signature(self, content: int) -> Signature:
        return Signature.of(self._distinct.row(content - 1, named=True)) if content else _UNKNOWN


@derived("signatures")
def _contents(snapshot: Snapshot) -> _Contents:
    return _Contents(snapshot.table("signatures"))


@derived("signatures", "signature_uses", "communicators")
def described_uses(snapshot: Snapshot) -> pl.DataFrame:
    """The uses on communicators that are surely the same on all ranks, with their signatures."""
    key = ["generation", "rank", "signature"]
    facts = ["op", "function", "site", "time_ns", "content"]
    known = _contents(snapshot).table.select(*key, *facts).unique(key)
    is_sound = (pl.col("count") > 0) & (pl.col("first") > 0) & (pl.col("first") <= pl.col("last"))
    uses = snapshot.table("signature_uses").filter(on_verified(snapshot), is_sound)
    return uses.join(known, on=key, how="left").with_columns(pl.col("content").fill_null(0))


def mismatches(snapshot: Snapshot) -> list[Mismatch]:
    generation = newest(snapshot, "ranks")["generation"].max()
    return [each for made_in, each in _mismatches(snapshot) if made_in == generation]


@derived("signatures", "signature_uses", "communicators")
def _mismatches(snapshot: Snapshot) -> list[tuple[int, Mismatch]]:
    uses = described_uses(snapshot)
    if uses.is_empty():
        return []
    generation = uses.select(pl.max("generation")).item()
    uses = uses.filter(generation=generation)
    found = [*_in_messages(snapshot, uses), *_in_collectives(snapshot, uses)]
    return [(generation, each) for each in found]


def _split(rows: pl.DataFrame, by: list[str]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """For each group: the rows that `Uses` takes, and then their rank and time."""
    columns = [*by, "member", "content", *_SPAN, "rank", "time_ns"]
    array = rows.sort(*by, "member", "first").select(pl.col(columns).cast(pl.Int64).fill_null(0))
    values = array.to_numpy()
    starts = np.flatnonzero((np.diff(values[:, : len(by)], axis=0) != 0).any(axis=1)) + 1
    for group in np.split(values, starts) if len(values) else ():
        yield tuple(group[0, : len(by)].tolist()), group[:, len(by) :]


def _in_messages(snapshot: Snapshot, uses: pl.DataFrame) -> Iterator[Mismatch]:
    signature, sends = _contents(snapshot).signature, pl.col("op") == int(Op.SEND)
    uses = uses.drop_nulls(["peer", "tag", "op"]).with_columns(
        member=(~sends).cast(pl.Int64),
        source=pl.when(sends).then("rank").otherwise("peer"),
        dest=pl.when(sends).then("peer").otherwise("rank"),
    )
    ends = uses.select(*_CHANNEL, "member", "content").unique()
    met = ends.filter(member=0).join(ends.filter(member=1), on=_CHANNEL)
    pairs = met.select("content", "content_right").unique()
    differ = [bool(signatures.in_message(*map(Party, map(signature, p)))) for p in pairs.rows()]
    suspects = met.join(pairs.filter(pl.Series(differ, dtype=pl.Boolean)), on=pairs.columns)
    # Programs with a tag for each step have many channels that are alike.
    known: dict[bytes, list[Conflict]] = {}
    for channel, rows in _split(uses.join(suspects, on=_CHANNEL, how="semi"), _CHANNEL):
        parties = [Party(signature(content)) for content in rows[:, 1].tolist()]
        pattern = rows[:, :6].tobytes()
        if pattern not in known and len(known) < _MOST_KINDS_OF_CHANNEL:
            channel_uses = Uses(rows[:, :6], parties.__getitem__, signatures.in_message)
            known[pattern] = channel_uses.conflicts(2, set())
        for each in known.get(pattern, ()):
            yield Mismatch(
                each.disagreement,
                parties[each.one].signature,
                parties[each.other].signature,
                *((channel[1],), (channel[2],), channel[0], 0, None),
                int(rows[[each.one, each.other], 7].max()),
                *(each.times, each.is_exact and len(known) < _MOST_KINDS_OF_CHANNEL),
                origin=(*channel, each.one, each.other),
            )


def _in_collectives(snapshot: Snapshot, uses: pl.DataFrame) -> Iterator[Mismatch]:
    is_collective = pl.col("tag").is_null() | (pl.col("op") == int(Op.COLLECTIVE))
    uses = uses.filter(is_collective).with_columns(member="rank")
    has_data = _contents(snapshot).table.filter(
        pl.any_horizontal(pl.col("send_bytes", "receive_bytes", "root").is_not_null())
    )
    may_differ = pl.col("content").is_in(has_data["content"].implode()).any() | (
        pl.n_unique("function") > 1
    )
    uses = uses.filter(may_differ.over("comm", "tag"))
    comms = latest_communicators(snapshot).join(uses, on="comm", how="semi")
    groups = {comm: groups for comm, *groups in comms["comm", "members", "remote"].rows()}
    for (comm, made_by), rows in _split(uses, ["comm", "tag"]):
        yield from _on_comm(snapshot, comm, made_by, rows, [each for each in groups[comm] if each])


def _on_comm(
    snapshot: Snapshot, comm: int, made_by: int, rows: np.ndarray, groups: list[list[int]]
) -> Iterator[Mismatch]:
    places = {
        rank: (position, number if groups[1:] else None)
        for number, group in enumerate(groups)
        for position, rank in enumerate(group)
    }
    rows = rows[np.isin(rows[:, 6], [rank for rank in places if rank is not None])]
    if not len(rows):
        return
    signature, ranks = _contents(snapshot).signature, rows[:, 6]

    def party(row: int) -> Party:
        return Party(signature(int(rows[row, 1])), *places[ranks[row]])

    rows[:, 0] = np.unique(ranks, return_inverse=True)[1]
    uses = Uses(rows[:, :6], party, signatures.in_collective)
    for each in uses.conflicts(
        len(places), snapshot.reader_state(_Cleared).ordinals[comm, made_by]
    ):
        one, other = party(each.one).signature, party(each.other).signature
        by_position = each.disagreement.blocks and (one.varies or other.varies)
        ours, theirs = (
            tuple(ranks[[row] if by_position else uses.alike(row, each.ordinal)].tolist())
            for row in (each.one, each.other)
        )
        yield Mismatch(
            each.disagreement,
            *(one, other, ours, theirs, comm, made_by, each.ordinal),
            int(rows[[each.one, each.other], 7].max()),
            *(each.times, each.is_exact),
            origin=(comm, made_by, each.ordinal),
        )
