"""The program's MPI sessions, process sets against ranks, and what was made from each set."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl
from markupsafe import Markup

from mpiscope._wording import count_text, ranks_text
from mpiscope.analysis.mpit import process_sets
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.views import reserved_ranks
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.views.run_info import why_no_mpit_data
from mpiscope.dashboard.widgets import markup, palette, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

_MOST_ROWS = 64
_MOST_SQUARES = 32
_MOST_OWN_SETS = 8
_MOST_TIMES = 8
_MOST_COMMS = 200
_PSET_COLUMNS = {
    "Name": "index", "Listed by ranks": "prose", "Members": "prose", "Size": "number",
    "First seen": "prose", "Info": "prose",
}  # fmt: skip
_SESSION_COLUMNS = {
    "Session": "index", "Ranks": "index", "Thread level": "word", "Lifetime": "prose third",
    "Info": "prose",
}  # fmt: skip


@dataclass(frozen=True)
class SessionsData:
    ranks: int
    now_ns: int
    psets: pl.DataFrame
    sessions: pl.DataFrame
    comms: pl.DataFrame
    origins: pl.DataFrame
    why_no_psets: str
    reserved: reserved_ranks.ReservedRanks
    gaps: tuple[str, ...]


class SessionsView(View[SessionsData]):
    name = "sessions"
    title = "Sessions"
    help_text = (
        "A process set (pset) is a named group of ranks that a session can build a communicator "
        "from, and one name can mean a different set on each rank."
    )
    filtered = False

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._psets = Card("Process sets")
        self._sessions = Card("The program's sessions")
        self._tree = Card("From session to communicator")
        self.cards = [self._psets, self._sessions, self._tree]

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: None) -> SessionsData:
        def among(column: str) -> pl.Expr:
            if selection.ranks is None:
                return pl.lit(True)
            return pl.col(column).list.eval(pl.element().is_in(selection.ranks)).list.any()

        psets = process_sets.pset_groups(snapshot)
        sessions = process_sets.session_groups(snapshot)
        why = why_no_mpit_data(snapshot)
        if snapshot.table("catalog").height:
            why = (
                "No process set has been read. The library must have MPI 4 sessions, "
                "and a rank below MPI_THREAD_MULTIPLE reads them only between its calls."
            )
        comms = process_sets.descendants(snapshot).filter(among("members"))
        origins = process_sets.origins(snapshot, comms.head(_MOST_COMMS))
        return SessionsData(
            activity.rank_count(snapshot),
            snapshot.now_ns,
            _fold_own_sets(psets.table.filter(among("ranks"))),
            sessions.table.filter(among("ranks")),
            comms,
            origins.filter(among("ranks").fill_null(True)),
            why,
            reserved_ranks.read(snapshot),
            (*psets.gaps, *sessions.gaps),
        )

    def draw(self, result: SessionsData) -> None:
        chosen = self.focus.ranks
        whose = f" of {self.focus.ranks_text}" if chosen else ""
        self._psets.set_title(f"Process sets{whose}")
        self._sessions.set_title(f"Sessions{whose}" if chosen else "The program's sessions")
        cells = partial(_pset_cells, result.ranks, chosen)
        what = "sets; psets() has them all"
        psets = markup.head_table(_PSET_COLUMNS, result.psets, cells, _MOST_ROWS, what)
        if reserved := reserved_ranks.draw(result.reserved):
            psets = (psets or muted(result.why_no_psets, "p")) + reserved
        self._psets.show(psets, if_empty=result.why_no_psets)
        cells = partial(_session_cells, result.now_ns)
        self._sessions.show(
            markup.head_table(_SESSION_COLUMNS, result.sessions, cells, _MOST_ROWS, "sessions"),
            if_empty="The program has opened no session: MPI_Session_init opens one.",
        )
        if result.comms.is_empty():
            self._tree.show_empty("No communicator has been made from a pset's group.")
        else:
            rest = markup.left_out(result.comms.height, _MOST_COMMS, "communicators")
            tree = _tree(result.comms.head(_MOST_COMMS).to_dicts(), result.origins.to_dicts())
            self._tree.show(tree + muted(rest, "p"))


def _fold_own_sets(psets: pl.DataFrame) -> pl.DataFrame:
    """Merges the rows of a pset like mpi://SELF, if they are many, into one with `own` true."""
    alone = (pl.col("members") == pl.col("ranks")).fill_null(False) & (pl.col("size") == 1)
    own = alone & (alone.sum().over("name") > _MOST_OWN_SETS)
    every = ("ranks", "seen_ns")
    return (
        psets.with_columns(own=own)
        .group_by(
            "name",
            "own",
            row=pl.when(~pl.col("own")).then(pl.int_range(pl.len())),
            maintain_order=True,
        )
        .agg(pl.exclude("name", "own", *every).first(), pl.col(every).explode(empty_as_null=False))
    )


def _pset_cells(ranks: int, chosen: Sequence[int], pset: Row) -> list[markup.Content]:
    listed = _squares(pset["ranks"], ranks, palette.COMPUTE, chosen)
    if pset["unlisted_by"]:
        missing = muted(f" not listed by {ranks_text(pset['unlisted_by'])}")
        listed += tag("div", chip("ranks disagree", "warn"), missing)
    members = muted("not safe to ask")
    if pset["own"]:
        members = tag("span", "each rank by itself")
    elif pset["members"] is not None:
        members = _squares(pset["members"], ranks, palette.MPI, chosen)
    if pset["overlaps"]:
        members += tag("div", chip("ranks disagree", "warn"), muted(" on who is in it"))
    name = tag("code", pset["name"])
    return [name, listed, members, pset["size"], _first_seen(pset), _info(pset["info"])]


def _first_seen(pset: Row) -> Markup:
    if not pset["appeared"]:
        return tag("span", units.timestamp(min(pset["seen_ns"])), cls="key")
    times = sorted(zip(pset["seen_ns"], pset["ranks"], strict=True))
    lines = [f"rank {rank} at {units.timestamp(seen_ns)}" for seen_ns, rank in times]
    if len(lines) > _MOST_TIMES:
        lines = [f"first on {lines[0]}", f"last on {lines[-1]}"]
    return chip("appeared", "accent") + markup.join(tag("div", line, cls="key") for line in lines)


def _squares(inside: list[int], ranks: int, color: str, chosen: Sequence[int]) -> Markup:
    """Lists the ranks `inside`. In a small run, each rank also gets a square."""
    squares = (
        tag("i", cls="cell on" if rank in chosen else "cell", title=rank,
            style=f"background:{color if rank in inside else palette.IDLE}")
        for rank in range(ranks if ranks <= _MOST_SQUARES else 0)
    )  # fmt: skip
    return tag("div", *squares, tag("span", units.rank_list(inside)), cls="squares")


def _info(text: str | None) -> Markup:
    pairs = json.loads(text or "{}")
    return markup.join(tag("div", tag("code", f"{k}={v}"), cls="muted") for k, v in pairs.items())


def _session_cells(now_ns: int, session: Row) -> list[markup.Content]:
    start_ns, end_ns = session["first_start_ns"], now_ns if session["open"] else session["end_ns"]
    whole = max(now_ns, end_ns, 1)
    place = f"left:{start_ns / whole:.1%};width:{(end_ns - start_ns) / whole:.1%}"
    track = tag("div", tag("i", style=f"{place};background:{palette.MPI}"), cls="track lifetime")
    began = f"from {units.timestamp(start_ns)}"
    if units.timestamp(session["last_start_ns"]) != units.timestamp(start_ns):
        began += f" (last rank {units.timestamp(session['last_start_ns'])})"
    ended: markup.Content = f"to {units.timestamp(end_ns)}"
    if session["open"]:
        partly = len(session["open"]) < len(session["ranks"])
        ended = chip(f"open on {ranks_text(session['open'])}" if partly else "open", "accent")
    if session["abandoned"]:
        unfinalized = chip(f"not finalized on {ranks_text(session['abandoned'])}", "warn")
        ended = markup.join([ended, " ", unfinalized])
    return [
        session["session"],
        units.rank_list(session["ranks"]),
        session["thread_level"] or muted("not given"),
        track + tag("div", began, " ", ended),
        _info(session["info"]),
    ]


def _branch(label: Markup, children: list[Markup]) -> Markup:
    return tag("li", label, tag("ul", *children) if children else None)


def _tree(comms: list[Row], origins: list[Row]) -> Markup:
    """A communicator stands under each session that any of its members made it from."""

    def communicator(comm: Row) -> Markup:
        details = f" {comm['made_by']}, {ranks_text(comm['members'])}"
        name = comm["name"] and tag("code", comm["name"])
        freed = markup.join([" ", chip("freed", "warn")]) if comm["freed"] else None
        number = chip(f"communicator {comm['comm']}")
        label = markup.join([number, " ", name, muted(details), freed])
        made = (
            each for each in comms if each["parent"] == comm["comm"] and each["session"] is None
        )
        return _branch(label, list(map(communicator, made)))

    sessions: dict[tuple[int, tuple[int, ...]], dict[str, dict[tuple[int, ...], list[Markup]]]] = {}
    by_number = {comm["comm"]: comm for comm in comms}
    for origin in origins:
        comm = by_number[origin["comm"]]
        owner = origin["session"], tuple(origin["ranks"] or ())
        groups = sessions.setdefault(owner, {}).setdefault(origin["pset"], {})
        groups.setdefault(tuple(comm["members"]), []).append(communicator(comm))

    def group(members: tuple[int, ...], made: list[Markup]) -> Markup:
        details = muted(f" {count_text(len(members), 'member')}: {ranks_text(members)}")
        return _branch(chip("group") + details, made)

    def pset(name: str, groups: dict[tuple[int, ...], list[Markup]]) -> Markup:
        label = markup.join([chip("pset"), " ", tag("code", name)])
        return _branch(label, [group(*each) for each in groups.items()])

    def session(number: int, ranks: tuple[int, ...]) -> Markup:
        whose = ranks_text(ranks) if ranks else "one of the members"
        return chip(f"session {number}", "accent") + muted(f" of {whose}")

    roots = (
        _branch(session(*owner), [pset(*each) for each in psets.items()])
        for owner, psets in sorted(sessions.items())
    )
    return tag("ul", *roots, cls="tree")
