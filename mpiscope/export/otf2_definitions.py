"""What the events of an OTF2 archive refer to: locations, communicators, regions and attributes."""

import functools
import re
from typing import Any

import otf2
import polars as pl
from otf2 import CollectiveOp, CollectiveRoot, GroupType, Paradigm, RegionRole, Type

from mpiscope._wording import printable
from mpiscope.analysis.query.names import comm_name
from mpiscope.analysis.query.selection import RANK
from mpiscope.export.spans import MAIN_TRACK
from mpiscope.export.trace import Trace, rank_name
from mpiscope.recording import Row

_COLLECTIVE_ROLES = {
    "BARRIER": RegionRole.BARRIER,
    "BCAST|SCATTERV?": RegionRole.COLL_ONE2ALL,
    "REDUCE|GATHERV?": RegionRole.COLL_ALL2ONE,
    "ALL(GATHERV?|TOALL[VW]?|REDUCE)|REDUCE_SCATTER(_BLOCK)?": RegionRole.COLL_ALL2ALL,
    "(EX)?SCAN": RegionRole.COLL_OTHER,
}
_ROLES = {
    "send": RegionRole.POINT2POINT,
    "receive": RegionRole.POINT2POINT,
    "collective": RegionRole.COLL_OTHER,
    "one_sided": RegionRole.RMA,
    "io": RegionRole.FILE_IO,
    "region": RegionRole.CODE,
    "lost": RegionRole.ARTIFICIAL,
}
_PARADIGMS = {"region": Paradigm.USER, "lost": Paradigm.MEASUREMENT_SYSTEM}
# The columns of a span that become attributes, each with the value that goes without saying.
_NUMBERS = {"repeats": 1, "error": 0, "index": None, "count": None}


@functools.cache
def collective_op(function: str | None) -> Any:
    """None for a neighborhood collective, which OTF2 has no operation for."""
    if function is None or (base := _base_name(function)).startswith("NEIGHBOR_"):
        return None
    # The other collective calls make a communicator, a window, a file or a persistent request.
    is_named = re.fullmatch("|".join(_COLLECTIVE_ROLES), base)
    return getattr(CollectiveOp, base) if is_named else CollectiveOp.CREATE_HANDLE


def _base_name(function: str) -> str:
    return function.upper().removeprefix("MPI_").removeprefix("I")


class Definitions:
    """Defines the processes and communicators at once, and the rest when it is first asked for."""

    def __init__(self, archive: Any, trace: Trace, spans: pl.DataFrame) -> None:
        self._archive, self._defined = archive, archive.definitions
        self._regions: dict[tuple[str, str], Any] = {}
        self._lines: dict[tuple[str, int], Any] = {}
        self._numbers = {name: self._defined.attribute(name, type=Type.INT64) for name in _NUMBERS}
        self._line = self._defined.attribute("SOURCE_CODE_LOCATION", type=Type.SOURCE_CODE_LOCATION)
        # An inter-communicator becomes one of both its groups: the package can neither write nor
        # read OTF2's own definition of one.
        both = pl.concat_list("members", pl.col("remote").fill_null([])).list.drop_nulls()
        comms = trace.communicators().with_columns(members=both)
        members = comms.select("generation", rank="members").explode("rank", empty_as_null=False)
        known = pl.concat([trace.ranks().select(RANK), spans.select(RANK).unique(), members])
        self._main = self._define_ranks(trace, known.unique())
        self._comms: dict[tuple[int, int | None], tuple[Any, dict[int, int]]] = {}
        for row in comms.iter_rows(named=True):
            self._define_comm(row)

    def event_writer(self, generation: int, rank: int, name: str) -> Any:
        return self._archive.event_writer(name, group=self._main[generation, rank].group)

    def comm_and_rank(self, generation: int, step: Row) -> tuple[Any, int]:
        """A step's communicator, and the rank that its peer has there, which may be undefined."""
        defined, ranks = self._comms.get((generation, step["comm"]), (None, {}))
        return defined, ranks.get(step["peer"], CollectiveRoot.NONE.value)

    def region(self, span: Row) -> Any:
        name, kind = key = span["name"], span["kind"]
        if key not in self._regions:
            role = _ROLES.get(kind, RegionRole.FUNCTION)
            for pattern, special in _COLLECTIVE_ROLES.items() if kind == "collective" else ():
                role = special if re.fullmatch(pattern, _base_name(name)) else role
            self._regions[key] = self._defined.region(
                printable(name), region_role=role, paradigm=_PARADIGMS.get(kind, Paradigm.MPI)
            )
        return self._regions[key]

    def attributes(self, span: Row) -> dict[Any, Any]:
        found = {
            self._numbers[name]: span[name]
            for name, usual in _NUMBERS.items()
            if span[name] not in (None, usual)
        }
        if span["file"]:
            file, line = key = span["file"], span["line"] or 0
            if key not in self._lines:
                self._lines[key] = self._defined.source_code_location(printable(file), line)
            found[self._line] = self._lines[key]
        return found

    def _define_ranks(self, trace: Trace, ranks: pl.DataFrame) -> dict[tuple[int, int], Any]:
        """Gives the location of each rank's main thread, which stands for it in communicators."""
        job = self._defined.system_tree_node(printable(trace.name), "machine")
        main = {}
        hosts = ranks.join(trace.ranks(), on=RANK, how="left").sort(RANK)
        for generation, rank, host in hosts.select(*RANK, "host").rows():
            node = self._defined.system_tree_node(printable(host or "unknown"), "node", job)
            process = self._defined.location_group(
                rank_name(generation, rank), otf2.LocationGroupType.PROCESS, node
            )
            main[generation, rank] = self._defined.location(MAIN_TRACK, group=process)
            # Readers expect a file of events even from a location that has none.
            self._archive.event_writer_from_location(main[generation, rank])
        self._group("ranks", GroupType.COMM_LOCATIONS, list(main.values()))
        return main

    def _define_comm(self, row: Row) -> None:
        members = [self._main[row["generation"], rank] for rank in row["members"]]
        name = comm_name(row["comm"], row) + (", both groups" if row["remote"] else "")
        parent, _ = self._comms.get((row["generation"], row["parent"]), (None, {}))
        # The package merges equal definitions, so the group's name keeps duplicates apart.
        group = self._group(f"communicator {row['comm']}", GroupType.COMM_GROUP, members)
        defined = self._defined.comm(printable(name), group, parent)
        ranks = {rank: position for position, rank in enumerate(row["members"])}
        self._comms[row["generation"], row["comm"]] = defined, ranks

    def _group(self, name: str, kind: Any, members: list[Any]) -> Any:
        return self._defined.group(name, group_type=kind, paradigm=Paradigm.MPI, members=members)
