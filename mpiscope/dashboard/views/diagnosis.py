"""Why the run hangs, what is wrong with it, and advice."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope.analysis import diagnosis
from mpiscope.analysis.finding import Finding
from mpiscope.analysis.hangs.causes import Hang, hang_after_ns
from mpiscope.analysis.hangs.evidence import Rank, State
from mpiscope.analysis.hangs.explanation import current_samples
from mpiscope.analysis.hangs.stack_tree import StackTree, merge_stacks
from mpiscope.analysis.query import peers
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.query.stream import last_calls
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import markup, python_stack, stack_tree, units, wait_graph
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, join, muted, tag
from mpiscope.recording.snapshot import Snapshot

_MOST_HANGS = 5
_MOST_FAULTS = 20
_MOST_RANKS = 8
_LAST_CALLS = 5
_NO_STACK = {State.ENDED: "the rank has ended", State.IDLE: "the rank is between cells"}
_CALL_COLUMNS = {"Began": "number", "Call": "index", "With": "index", "Line": "rest"}


@dataclass(frozen=True)
class DiagnosisData:
    found: diagnosis.Diagnosis
    # Each rank that is involved, with its hang. The chosen ones come first, then the causes.
    ranks: dict[int, Hang]
    calls: pl.DataFrame
    stacks: StackTree
    no_hang_text: str
    no_fault_text: str
    gaps: tuple[str, ...]


class DiagnosisView(View[DiagnosisData]):
    name = "diagnosis"
    title = "Diagnosis"
    help_text = (
        "A finding in red is certain, and any other is a suspicion or advice: "
        "choose one to follow it through the other views."
    )
    static_help_text = "A finding in red is certain, and any other is a suspicion or advice."
    filtered = False

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._hangs = Card("Who waits for whom", is_picture=True)
        self._stacks = Card("Stacks, merged")
        self._ranks = Card("Last calls")
        self._advice = Card("Advice")
        self._faults = Card("Wrong data, leaks and crashes")
        self.cards = [self._faults, self._hangs, self._stacks, self._ranks, self._advice]

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: None) -> DiagnosisData:
        found = diagnosis.diagnose(snapshot)
        hang_by_rank: dict[int, Hang] = {}
        for hang in found.hangs:
            for rank in (*hang.finding.culprits, *hang.finding.ranks):
                hang_by_rank.setdefault(rank, hang)
        chosen = set(selection.ranks or ())
        ranks = dict(sorted(hang_by_rank.items(), key=lambda each: each[0] not in chosen))
        generation = found.hangs[0].generation if found.hangs else 0
        threshold = units.duration(hang_after_ns(snapshot))
        subject = "No rank has" if snapshot.live else "When the run ended, no rank had"
        no_hang_text = f"{subject} been waiting for another for {threshold} or more."
        calls = last_calls(snapshot, generation, list(ranks)[:_MOST_RANKS], _LAST_CALLS)
        no_fault_text = "The checks have found nothing."
        if not snapshot.info.get("check"):
            no_fault_text += " Buffers are checked only with --check, or check=True."
        return DiagnosisData(
            found, ranks, calls, merge_stacks(found.hangs), no_hang_text, no_fault_text, found.gaps
        )

    def draw(self, result: DiagnosisData) -> None:
        hangs, focus = result.found.hangs, self.focus
        faults = result.found.faults
        rest = markup.left_out(len(faults), _MOST_FAULTS, "findings; diagnose() has them all")
        drawn = join(_fault(finding, focus) for finding in faults[:_MOST_FAULTS])
        self._faults.show(drawn and drawn + muted(rest), if_empty=result.no_fault_text)
        # A hang keeps the top of the page, unless there is a fault that may explain it.
        self._faults.layout.visible = bool(faults) or not hangs
        rest = markup.left_out(len(hangs), _MOST_HANGS, "findings; diagnose() has them all")
        drawn = join(_finding(hang.finding, focus, hang) for hang in hangs[:_MOST_HANGS])
        self._hangs.show(drawn and drawn + muted(rest), if_empty=result.no_hang_text)
        self._stacks.layout.visible = bool(result.stacks.chief)
        self._stacks.show(stack_tree.draw(result.stacks, focus))
        self._ranks.layout.visible = bool(hangs)
        shown = list(result.ranks.items())[:_MOST_RANKS]
        boxes = (_rank_details(hang, rank, result.calls, focus) for rank, hang in shown)
        rest = markup.left_out(len(result.ranks), _MOST_RANKS, "ranks")
        self._ranks.show(tag("div", *boxes, cls="ranks") + muted(rest))
        self._advice.show(
            join(_finding(finding, focus) for finding in result.found.advice),
            if_empty="There is no sign of pickled hot paths, uneven work or shared cores.",
        )


def _finding(finding: Finding, focus: Focus, hang: Hang | None = None) -> Markup:
    tone = "" if hang is None else markup.finding_tone(finding)
    heading = focus.finding_button(finding, chip(diagnosis.title(finding), tone))
    words = tag("p", heading, " ", finding.message.partition("\n")[0])
    return tag("div", words, None if hang is None else wait_graph.draw(hang, focus), cls="finding")


def _fault(finding: Finding, focus: Focus) -> Markup:
    heading = chip(diagnosis.title(finding), markup.finding_tone(finding))
    words, _, stack = finding.message.partition("\n")
    lines = (focus.place(*site, opens="source") for site in finding.sites if site.line)
    return tag(
        "div",
        tag("p", focus.finding_button(finding, heading), " ", words),
        tag("p", *lines, cls="places"),
        python_stack.draw(stack) if stack else None,
        cls="finding",
    )


def _rank_details(hang: Hang, number: int, calls: pl.DataFrame, focus: Focus) -> Markup:
    rank = hang.evidence.ranks[number]
    what, where = wait_graph.activity_text(hang, number, focus)
    waited = f" for {units.duration(rank.waits[0].waited_ns)}" if rank.waits else ""
    cause = chip("cause", "bad") if number in hang.finding.culprits else None
    rows = [_call_cells(call, focus) for call in calls.filter(rank=number).iter_rows(named=True)]
    name = focus.rank(number, f"Rank {number}")
    return tag(
        "section",
        tag("h3", name, f": {what}{waited} ", muted(where), " ", cause),
        markup.table(_CALL_COLUMNS, rows)
        if rows
        else muted("None of its calls is on record.", "p"),
        _own_stack(rank),
        data_key=number,
    )


def _own_stack(rank: Rank) -> Markup:
    """What the merged stacks lack: a traceback, or without sampling the stacks of the agent."""
    if rank.row["traceback"]:
        return python_stack.draw(rank.row["traceback"])
    if rank.stacks or rank.waits:
        return Markup()
    stacks = (f"{row['name']}:\n{row['stack']}" for row in current_samples(rank))
    why = _NO_STACK.get(rank.state, "it was not sampled")
    return join(map(python_stack.draw, stacks)) or muted(f"No stack: {why}.", "p")


def _call_cells(call: dict[str, Any], focus: Focus) -> list[markup.Content]:
    partners = "; ".join(peers.phrases(call))
    repeats = f" \u00d7{call['repeats']:,}" if call["repeats"] > 1 else ""
    return [
        units.timestamp(call["start_ns"]),
        markup.function(call["method"] or call["function"], call["family"]) + repeats,
        tag("span", partners, title=partners, cls="partners"),
        focus.site(call["file"], call["line"], call["code"]),
    ]
