"""Finds the ordinals at which members' signatures meet and disagree, from `signature_uses` alone.

A use surely has its first and last ordinal, and each one between if it has no gap but its stride.
Any other ordinal belongs to one of the uses that span it, provided that a member's uses account
for all its ordinals. A conflict is certain if each of those disagrees.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpiscope.analysis.checks.signatures import Disagreement, Party, Side

_MOST_LAST_ORDINALS, _MOST_UNSURE_MEMBERS = 512, 16

Compare = Callable[[Party, Party], Disagreement | None]


class Conflict(NamedTuple):
    """Between two rows of the uses. It happened at least `count` times, first at `ordinal`."""

    one: int
    other: int
    ordinal: int
    disagreement: Disagreement
    times: int
    is_exact: bool


class Uses:
    """Of one channel, or of one communicator's collectives.

    `rows` has the member, the content, and the first, last, count and stride of each. Equal
    contents are equal signatures, and `party` gives that of a row.
    """

    def __init__(self, rows: np.ndarray, party: Callable[[int], Party], compare: Compare) -> None:
        self.members, self.contents, self.first, self.last, self.count, stride = rows.T
        self.stride = np.maximum(stride, 1)
        self._party, self._compare = party, compare
        self._is_regular = (self.last - self.first) // self.stride + 1 == self.count
        self._tops = np.zeros(self.members.max() + 1, np.int64)
        np.maximum.at(self._tops, self.members, self.last)
        self._is_complete = np.bincount(self.members, self.count) == self._tops

    def conflicts(self, member_count: int, cleared: set[int]) -> list[Conflict]:
        """`cleared` gains the ordinals on which all members are known to agree."""
        firsts = set(self.first.tolist())
        lasts = sorted(set(self.last.tolist()) - firsts - cleared)[:_MOST_LAST_ORDINALS]
        found: dict[tuple[int, int], Conflict] = {}
        for ordinal in sorted([*(firsts - cleared), *lasts]):
            sure, unsure = self._at(ordinal)
            pairs = [*self._among(sure), *self._against_unsure(ordinal, sure, unsure)]
            if not pairs and len(sure) == member_count and ordinal in firsts:
                cleared.add(ordinal)
            for one, other, disagreement in pairs:
                if (one, other) not in found:
                    times = self._times(one, other)
                    found[one, other] = Conflict(one, other, ordinal, disagreement, *times)
        return list(found.values())

    def alike(self, row: int, ordinal: int) -> np.ndarray:
        """The rows that surely had the same signature at an ordinal."""
        sure, _ = self._at(ordinal)
        return np.union1d(sure[self.contents[sure] == self.contents[row]], [row])

    def _at(self, ordinal: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that surely have an ordinal, and those that may, of the other members."""
        rows = np.flatnonzero((self.first <= ordinal) & (ordinal <= self.last))
        rows = rows[(ordinal - self.first[rows]) % self.stride[rows] == 0]
        members = self.members[rows]
        is_sure = (
            self._is_regular[rows] | (self.first[rows] == ordinal) | (self.last[rows] == ordinal)
        )
        if is_sure.all():
            return rows, rows[:0]
        is_complete = self._is_complete[members]
        is_sure |= is_complete & (np.bincount(members)[members] == 1)
        return rows[is_sure], rows[is_complete & ~np.isin(members, members[is_sure])]

    def _among(self, rows: np.ndarray) -> Iterator[tuple[int, int, Disagreement]]:
        _, firsts = np.unique(self.contents[rows], return_index=True)
        kinds: list[int] = np.sort(rows[firsts]).tolist()
        parties = [self._party(row) for row in kinds]
        if any(each.signature.varies or each.group is not None for each in parties):
            kinds = rows.tolist()
            parties = [self._party(row) for row in kinds]
        for one, other in _pairs_to_compare(parties):
            if disagreement := self._compare(parties[one], parties[other]):
                yield kinds[one], kinds[other], disagreement

    def _either_way(self, row: int, other: int) -> tuple[int, int, Disagreement] | None:
        for one, two in ((row, other), (other, row)):
            if disagreement := self._compare(self._party(one), self._party(two)):
                return one, two, disagreement
        return None

    def _against_unsure(
        self, ordinal: int, sure: np.ndarray, unsure: np.ndarray
    ) -> Iterator[tuple[int, int, Disagreement]]:
        if not len(unsure):
            return
        ends = sure[(self.first[sure] == ordinal) | (self.last[sure] == ordinal)]
        anchors = ends[np.unique(self.contents[ends], return_index=True)[1]].tolist()
        for anchor in anchors[:_MOST_UNSURE_MEMBERS]:
            for member in np.unique(self.members[unsure])[:_MOST_UNSURE_MEMBERS]:
                found = self._all_against(anchor, unsure[self.members[unsure] == member])
                if found:
                    yield min(found, key=lambda each: self._unlikelihood(*each))

    def _all_against(self, anchor: int, rows: np.ndarray) -> list[tuple[int, int, Disagreement]]:
        """Nothing, unless each of the rows disagrees with the anchor."""
        found = []
        for row in rows.tolist():
            if (conflict := self._either_way(anchor, row)) is None:
                return []
            found.append(conflict)
        # Whichever it was, the finding must be no graver than it.
        mildest = [each for each in found if each[2].severity != "error"]
        return mildest or found

    def _unlikelihood(self, one: int, other: int, disagreement: Disagreement) -> tuple[bool, ...]:
        """Of several calls that it may have met, the one on the same line is named."""
        sites = {self._party(row).signature.site for row in (one, other)}
        return disagreement.subject == "function", len(sites) > 1

    def _times(self, one: int, other: int) -> tuple[int, bool]:
        if one == other:
            return int(self.count[one]), True
        if self._is_regular[one] and self._is_regular[other]:
            spans = ((self.first[r], self.last[r], self.stride[r]) for r in (one, other))
            return _shared(*(range(a, b + 1, step) for a, b, step in spans)), True
        times = max(self._times_against(one, other), self._times_against(other, one))
        return times, times == min(self.count[one], self.count[other])

    def _times_against(self, row: int, other: int) -> int:
        """All of a row's ordinals, if the other member had nothing that agrees meanwhile."""
        member = self.members[other]
        rivals = np.flatnonzero(
            (self.members == member)
            & (self.first <= self.last[row])
            & (self.first[row] <= self.last)
            & ((self.first - self.first[row]) % np.gcd(self.stride, self.stride[row]) == 0)
        )
        if not self._is_complete[member] or not self._all_against(row, rivals):
            return 1
        beyond = -(min(self._tops[member] - self.last[row], 0) // self.stride[row])
        return max(int(self.count[row] - beyond), 1)


def _shared(one: range, other: range) -> int:
    """How many numbers are in both, given that there is one."""
    divisor = math.gcd(one.step, other.step)
    period, modulus = math.lcm(one.step, other.step), other.step // divisor
    steps = (other.start - one.start) // divisor * pow(one.step // divisor, -1, modulus)
    low = max(one.start, other.start)
    first = low + (one.start + steps * one.step - low) % period
    return len(range(first, min(one.stop, other.stop), period))


def _pairs_to_compare(parties: Sequence[Party]) -> list[tuple[int, int]]:
    """One pair for each way in which parties can differ, since a v form has a block for each."""
    if len(parties) <= 4:
        return [(one, other) for one in range(len(parties)) for other in range(len(parties))]
    heads = {(*each.signature[:1], *each.signature[2:4]): at for at, each in enumerate(parties)}
    pairs = [(one, other) for one in heads.values() for other in heads.values() if one < other]
    senders = [at for at, each in enumerate(parties) if each.signature.send]
    receivers = [at for at, each in enumerate(parties) if each.signature.receive]
    if not senders or not receivers or len(senders) * len(receivers) > 2**23:
        return pairs
    positions = np.array([each.position for each in parties])
    groups = np.array([each.group or 0 for each in parties])
    numbers: dict[tuple[str, str | None], int] = {}

    def blocks(sides: list[Side | None], peers: list[int]) -> np.ndarray:
        """The number of the type and the bytes, by side and peer."""
        rows = []
        for side in filter(None, sides):
            types = [numbers.setdefault((each, side.layout), len(numbers)) for each in side.types]
            rows.append(
                [np.take(each, positions[peers], mode="wrap") for each in (types, side.sizes)]
            )
        return np.array(rows).transpose(1, 0, 2)

    sent_types, sent = blocks([parties[at].signature.send for at in senders], receivers)
    types, expected = blocks([parties[at].signature.receive for at in receivers], senders)
    across = groups[senders][:, None] != groups[receivers]
    ways = (sent_types * len(numbers) + types.T) * 8 + (sent != expected.T) * 4 + (sent != 0) * 2
    _, firsts = np.unique(ways + across, return_index=True)
    return pairs + [
        (senders[at // len(receivers)], receivers[at % len(receivers)]) for at in firsts
    ]
