"""Process sets by rank, and the program's MPI sessions."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope.analysis import activity, readings, tables
from mpiscope.analysis.selection import Selection
from mpiscope.dashboard import markup, palette, units
from mpiscope.dashboard.markup import chip, muted, tag
from mpiscope.dashboard.status import why_no_readings
from mpiscope.dashboard.view import Card, Host, View
from mpiscope.recording.reader import Snapshot

_MOST_ROWS = 64
_MOST_SQUARES = 64


@dataclass(frozen=True)
class Sets:
    ranks: int
    psets: pl.DataFrame
    sessions: pl.DataFrame
    why_no_psets: str
    gaps: tuple[str, ...]


class Sessions(View[Sets]):
    name = "sessions"
    title = "Sessions"
    reading = (
        "A process set (pset) is a named group of ranks that a session can build a communicator "
        "from, and one name can mean a different set on each rank."
    )
    filtered = False

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._psets = Card("Process sets")
        self._sessions = Card("The program's sessions")
        self.cards = [self._psets, self._sessions]

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: None) -> Sets:
        psets = readings.pset_groups(snapshot)
        sessions = tables.sessions(snapshot)
        why = why_no_readings(snapshot)
        if snapshot.table("catalog").height:
            why = (
                "No process set has been read. The library must have MPI 4 sessions, "
                "and a rank below MPI_THREAD_MULTIPLE reads them only between its calls."
            )
        ranks = activity.rank_count(snapshot)
        return Sets(ranks, psets.table, sessions.table, why, (*psets.gaps, *sessions.gaps))

    def draw(self, result: Sets) -> None:
        if result.psets.is_empty():
            self._psets.say(result.why_no_psets)
        else:
            columns = {
                "Name": "index", "Listed by ranks": "prose", "Members": "prose", "Size": "number",
                "First seen": "number", "Info": "prose",
            }  # fmt: skip
            rows = (_pset(row, result.ranks) for row in result.psets.head(_MOST_ROWS).to_dicts())
            rest = markup.left_out(result.psets.height, _MOST_ROWS, "sets; psets() has them all")
            self._psets.show(markup.table(columns, rows, rest))
        if result.sessions.is_empty():
            self._sessions.say("The program has opened no session: MPI.Session.Init() opens one.")
        else:
            columns = {
                "Rank": "index", "Session": "number", "Thread level": "word", "Began": "number",
                "Ended": "number", "Info": "prose",
            }  # fmt: skip
            rest = markup.left_out(result.sessions.height, _MOST_ROWS, "sessions")
            rows = (_session(row) for row in result.sessions.head(_MOST_ROWS).to_dicts())
            self._sessions.show(markup.table(columns, rows, rest))


def _pset(pset: dict[str, Any], ranks: int) -> list[markup.Content]:
    members = pset["members"]
    return [
        tag("code", pset["name"]),
        units.rank_list(pset["ranks"]),
        muted("not safe to ask") if members is None else _members(members, ranks),
        pset["size"],
        units.instant(pset["first_seen_ns"]),
        tag("code", pset["info"], cls="muted"),
    ]


def _members(members: list[int], ranks: int) -> Markup:
    inside = set(members)
    squares = (
        tag("i", style=f"background:{palette.MPI if rank in inside else palette.IDLE}")
        for rank in range(ranks if ranks <= _MOST_SQUARES else 0)
    )
    return tag("div", *squares, tag("span", units.rank_list(inside)), cls="squares")


def _session(session: dict[str, Any]) -> list[markup.Content]:
    ended = session["end_ns"]
    return [
        session["rank"],
        session["session"],
        session["thread_level"],
        units.instant(session["start_ns"]),
        chip("open", "accent") if ended is None else units.instant(ended),
        tag("code", session["info"], cls="muted"),
    ]
