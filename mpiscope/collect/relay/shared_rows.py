"""Takes out of a batch's rows what many ranks report alike: their cvars, and members of psets."""

from collections import defaultdict

from mpiscope.collect.numbering import CvarLists
from mpiscope.protocol import wire
from mpiscope.protocol.batch import Batch, CvarReading
from mpiscope.recording import Row

# Fewer are cheaper to store as they are.
_LEAST_CVARS, _LEAST_MEMBERS = 16, 8


class SharedRows:
    """Each method adds the lists that are new to `batch`, and gives the rows that are left."""

    def __init__(self) -> None:
        self._cvar_lists = CvarLists()
        self._member_lists: dict[tuple[int, ...], int] = {}

    def cvars(self, batch: Batch, rows: list[Row]) -> list[Row]:
        readings: dict[tuple[int, int, int], list[Row]] = defaultdict(list)
        for row in rows:
            readings[row["generation"], row["rank"], row["time_ns"]].append(row)
        left = []
        for (generation, rank, time_ns), own in readings.items():
            values = {row["name"]: row["value"] for row in own}
            if len(values) < _LEAST_CVARS:
                left += own
                continue
            number, changes = self._cvar_lists.split(values, batch.cvar_lists)
            batch.cvar_readings.append(CvarReading(generation, rank, time_ns, number, changes))
        return left

    def psets(self, batch: Batch, rows: list[Row]) -> list[Row]:
        return [self._pset(batch, row) for row in rows]

    def _pset(self, batch: Batch, row: Row) -> Row:
        members = row["members"]
        if members is None or not _LEAST_MEMBERS <= len(members) <= wire.MOST_RANKS:
            return row
        if (key := tuple(members)) not in self._member_lists:
            if not 0 <= min(members) <= max(members) < wire.MOST_RANKS:
                return row
            self._member_lists[key] = len(self._member_lists) + 1
            batch.member_lists.append(wire.ranges_of(members))
        return row | {"members": None, "member_list": self._member_lists[key]}
