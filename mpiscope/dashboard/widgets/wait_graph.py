"""A hang's wait-for graph, as SVG."""

import math
from collections import defaultdict
from collections.abc import Hashable

from markupsafe import Markup

from mpiscope._wording import ranks_text, shortened
from mpiscope.analysis.finding import call_name
from mpiscope.analysis.hangs.causes import Hang
from mpiscope.analysis.hangs.evidence import State
from mpiscope.dashboard.widgets import markup, palette
from mpiscope.dashboard.widgets.focus import Focus, Pick, format_ranks
from mpiscope.dashboard.widgets.markup import Content, tag

_MOST_NODES = 8
_WIDTH, _RADIUS = 760, 24
_LABEL_GAP = _RADIUS + 10
_STROKE = {"stroke": palette.NEUTRAL, "stroke_width": "2"}
# What fits between a node and the picture's edge.
_LONGEST_LABEL = 25
_Point = tuple[float, float]
_Activity = tuple[str, str]


def draw(hang: Hang, focus: Focus) -> Markup:
    """An arrow leads to a rank that is waited for. Many ranks that are alike share a node."""
    activities = _activities(hang, focus)
    shown = _groups(hang, activities)
    height = 90 if len(shown) <= 2 else 130 + 22 * len(shown)
    positions = [_position(index, len(shown), height) for index in range(len(shown))]
    sets = [frozenset(ranks) for ranks in shown]
    parts = []
    for ranks, start in zip(shown, positions, strict=True):
        needs = [need for rank in ranks for need in hang.dependencies.get(rank, ())]
        # Ranks in one collective share a need, which may name thousands.
        needs = list({id(need.ranks): need for need in needs}.values())
        for others, end in zip(sets, positions, strict=True):
            on_them = [need for need in needs if not need.ranks.isdisjoint(others)]
            if on_them and end != start:
                either = all(len(need.ranks) > 1 and not need.every for need in on_them)
                parts.append(_arrow(start, end, either))
        if len(ranks) == 1 and any(need.ranks == set(ranks) for need in needs):
            parts.append(_loop(start))
    for ranks, position in zip(shown, positions, strict=True):
        # In a crowded ring, arrows leave the top and bottom nodes where their labels would be.
        outward = (position[1] - height / 2) / 9 if len(shown) > 4 else 0
        doing = {activities[rank] for rank in ranks}
        label = doing.pop() if len(doing) == 1 else ("the other ranks", "")
        parts.append(_node(hang, ranks, label, position, position[1] + outward, focus))
    box, name = f"0 0 {_WIDTH} {height}", "Who waits for whom"
    picture = tag("svg", *parts, viewBox=box, cls="graph", role="img", aria_label=name)
    key = "Arrows lead to the rank waited for, dashed if any one would do. Bold rings are causes."
    return picture + markup.muted(key, "p")


def activity_text(hang: Hang, number: int, focus: Focus) -> _Activity:
    """What a rank is doing, and where."""
    rank = hang.evidence.ranks[number]
    row = rank.row
    if rank.waits:
        wait = rank.waits[0]
        return call_name(wait.function, wait.site), focus.place_text(*(wait.site or (None, None)))
    if row["error"]:
        kind = row["error"].partition(":")[0].rpartition(".")[2]
        return f"raised {kind}", focus.place_text(row["error_file"], row["error_line"])
    if rank.state is State.ENDED:
        return "died" if rank.died else "finished", ""
    return "idle" if rank.state is State.IDLE else "computing", ""


def _activities(hang: Hang, focus: Focus) -> dict[int, _Activity]:
    """Of each rank in the picture. One rank stands for all that wait in the same place."""
    activities: dict[int, _Activity] = {}
    firsts: dict[Hashable, int] = {}
    for number in sorted({*hang.finding.culprits, *hang.finding.ranks}):
        waits = hang.evidence.ranks[number].waits
        first = firsts.setdefault(waits[0].place, number) if waits else number
        activities[number] = activities.get(first) or activity_text(hang, number, focus)
    return activities


def _groups(hang: Hang, activities: dict[int, _Activity]) -> list[list[int]]:
    """The ranks of each node."""
    culprits = set(hang.finding.culprits)
    ranks = list(activities)
    if len(ranks) <= _MOST_NODES:
        return [[rank] for rank in ranks]
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: rank not in culprits):
        needed = frozenset(need.ranks for need in hang.dependencies.get(rank, ()))
        alike[rank in culprits, activities[rank], needed].append(rank)
    groups = list(alike.values())
    if len(groups) <= _MOST_NODES:
        return groups
    # One node stands for all the rest, so that a long cycle still closes.
    named = _MOST_NODES - 1
    return [*groups[:named], [rank for group in groups[named:] for rank in group]]


def _position(index: int, count: int, height: int) -> _Point:
    # Half a step round, so that no label sits at the top or the bottom of an even ring.
    angle = math.pi + 2 * math.pi * (index + (0.5 if count % 4 == 0 else 0)) / count
    return _WIDTH / 2 + 150 * math.cos(angle), height / 2 + (height / 2 - 32) * math.sin(angle)


def _node(
    hang: Hang, ranks: list[int], label: _Activity, position: _Point, label_y: float, focus: Focus
) -> Markup:
    (x, y), (what, where) = position, label
    is_cause = not set(hang.finding.culprits).isdisjoint(ranks)
    color = palette.LOSS if is_cause else palette.NEUTRAL
    look: dict[str, Content] = {"fill": color, "fill_opacity": "0.15"}
    if not set(focus.ranks).isdisjoint(ranks):
        look = {"fill": palette.MPI, "fill_opacity": "0.5"}
    look |= {"stroke": color, "stroke_width": 4 if is_cause else 1}
    name = ranks[0] if len(ranks) == 1 else f"{len(ranks)}\u00d7"
    size = "11" if len(ranks) > 999 else None
    label_x, anchor = (x - _LABEL_GAP, "end") if x < _WIDTH / 2 else (x + _LABEL_GAP, "start")
    return tag(
        "g",
        tag("title", f"{ranks_text(ranks)}: {what} {where}"),
        tag("circle", cls=None, cx=f"{x:.0f}", cy=f"{y:.0f}", r=_RADIUS, **look),
        _text(name, x, y + 5, "middle", font_weight="bold", font_size=size),
        _text(_label(what), label_x, label_y + (-3 if where else 5), anchor, font_weight="bold"),
        _text(_label(where), label_x, label_y + 15, anchor, opacity="0.75"),
        **focus.on_click(Pick(format_ranks(ranks))),
    )


def _text(text: Content, x: float, y: float, anchor: str, **style: str | None) -> Markup:
    return tag("text", text, x=f"{x:.0f}", y=f"{y:.0f}", text_anchor=anchor, **style)


def _label(text: str) -> str:
    return shortened(text, _LONGEST_LABEL)


def _loop(position: _Point) -> Markup:
    """The arrow of a rank that waits for itself, on the side that has no label."""
    x, y = position
    side = 1 if x < _WIDTH / 2 else -1
    return tag(
        "g",
        tag("path", d="M24-11h22a11 11 0 0 1 0 22h-12", fill="none", **_STROKE),
        tag("polygon", points="25,11 36,6 36,16", fill=palette.NEUTRAL),
        transform=f"translate({x:.0f} {y:.0f}) scale({side} 1)",
    )


def _arrow(start: _Point, end: _Point, dashed: bool) -> Markup:
    length = math.dist(start, end)
    along = ((end[0] - start[0]) / length, (end[1] - start[1]) / length)

    def point(distance: float, aside: float = 0) -> str:
        # Each arrow keeps to its right, so that two opposite ones stay apart.
        aside += 7
        x = start[0] + along[0] * distance - along[1] * aside
        return f"{x:.1f},{start[1] + along[1] * distance + along[0] * aside:.1f}"

    tip = length - _RADIUS - 3
    shaft = f"{point(_RADIUS + 2)} {point(tip - 8)}"
    head = f"{point(tip)} {point(tip - 11, 5)} {point(tip - 11, -5)}"
    return tag(
        "g",
        tag("polyline", points=shaft, **_STROKE, stroke_dasharray="5 4" if dashed else None),
        tag("polygon", points=head, fill=palette.NEUTRAL),
    )
