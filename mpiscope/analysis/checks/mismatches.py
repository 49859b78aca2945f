"""Sides of a message, or members of a collective, that disagree on what it is."""

from collections import defaultdict
from collections.abc import Iterator

from mpiscope._wording import capitalized, ranks_text
from mpiscope.analysis.checks.calls import (
    MOST_OF_A_KIND,
    Call,
    Calls,
    comm_text,
    is_at_rest,
    library_text,
    newest,
    times_text,
)
from mpiscope.analysis.checks.datatypes import Difference, amount_text, is_raw
from mpiscope.analysis.checks.meetings import Mismatch, mismatches
from mpiscope.analysis.finding import Finding, fault
from mpiscope.analysis.hangs.causes import find_hangs, hang_after_ns
from mpiscope.recording.snapshot import Snapshot

_KINDS = {
    "type": "type_mismatch",
    "count": "count_mismatch",
    "reduction": "op_mismatch",
    "layout": "layout_mismatch",
    "function": "collective_mismatch",
    "root": "collective_mismatch",
}
_LATE = " Watching began in mid-run, so the two calls may not be the ones that met."
_MARGIN_NS = 2_000_000_000


def find_mismatches(snapshot: Snapshot) -> Iterator[Finding]:
    calls = Calls(snapshot)
    groups: dict[tuple[object, ...], list[Mismatch]] = defaultdict(list)
    for each in _worth_saying(snapshot, mismatches(snapshot)):
        found = each.disagreement
        lines = [calls.at(*side[:2]).line for side in (each.one, each.other)]
        types = found.difference and found.difference[1:3]
        # In a collective, the data may go both ways.
        sides = frozenset(zip(lines, types or lines, strict=True))
        groups[found.subject, found.severity, sides].append(each)
    for group in list(groups.values())[: 4 * MOST_OF_A_KIND]:
        yield _finding(snapshot, calls, group)


def _worth_saying(snapshot: Snapshot, found: list[Mismatch]) -> Iterator[Mismatch]:
    """Once ranks are out of step, all that follows on their communicator differs too."""
    parted: dict[tuple[int, int], int] = {}
    for each in sorted(found, key=lambda each: (each.ordinal or 0, each.time_ns)):
        on = each.comm, each.made_by
        if each.ordinal is not None and each.ordinal > parted.get(on, each.ordinal):
            continue
        if each.disagreement.subject == "function" and each.ordinal is not None:
            parted[on] = each.ordinal
        is_disorder = each.disagreement.subject in ("function", "root") and not each.made_by
        if not (is_disorder and _may_be_a_hang(snapshot, each)):
            yield each


def _may_be_a_hang(snapshot: Snapshot, mismatch: Mismatch) -> bool:
    """The rules for hangs say more about one that leaves ranks waiting."""
    is_young = snapshot.now_ns - mismatch.time_ns < hang_after_ns(snapshot) + _MARGIN_NS
    hangs = (hang.finding.kind for hang in find_hangs(snapshot))
    return (is_young and not is_at_rest(snapshot)) or "collective_mismatch" in hangs


def _finding(snapshot: Snapshot, calls: Calls, group: list[Mismatch]) -> Finding:
    first = min(group, key=lambda each: (each.ordinal or 0, each.time_ns, each.ranks))
    one, other = calls.at(*first.one[:2]), calls.at(*first.other[:2])
    ranks = {rank for each in group for rank in (*each.ranks, *each.other_ranks)}
    times: dict[tuple[int, ...], int] = defaultdict(int)
    for each in group:
        times[each.origin] = max(times[each.origin], each.times)
    is_exact = all(each.is_exact for each in group)
    count = sum(times.values())
    if first.ordinal is not None and len({each.ranks for each in group}) > 1 and len(times) > 1:
        # Different members' rows may cover the same collectives.
        count, is_exact = max(len(times), *times.values()), False
    what, fix = _words(snapshot, first, one, other)
    more = ranks - {*first.ranks, *first.other_ranks}
    message = what + (f" It also involves {ranks_text(more)}." if more else "")
    message += times_text(snapshot, count, is_exact) + f" {fix}" + library_text([one, other])
    severity = first.disagreement.severity
    if not ranks.isdisjoint(newest(snapshot, "ranks").filter("late")["rank"]):
        severity, message = "warning", message + _LATE
    sides = sorted((first.ranks, first.other_ranks), key=len)
    odd_ones = sides[0] if len(sides[0]) < len(sides[1]) and not more else ranks
    kind = _KINDS[first.disagreement.subject]
    return fault(kind, severity, ranks, [one.site, other.site], first.time_ns, message, odd_ones)


def _words(snapshot: Snapshot, mismatch: Mismatch, one: Call, other: Call) -> tuple[str, str]:
    """What happened, and what to change."""
    who, whom = capitalized(ranks_text(mismatch.ranks)), ranks_text(mismatch.other_ranks)
    ours, theirs, found = mismatch.one, mismatch.other, mismatch.disagreement
    in_python = one.in_python or other.in_python
    if found.difference is not None:
        return _types(found.difference, who, whom, one, other)
    if found.subject == "count":
        sent, expected = (
            "some" if size < 0 else amount_text(types, size, in_python)
            for types, size in found.blocks
        )
        return (
            f"{who} sent {sent} in {one.text}, and {whom} expected {expected} in {other.text}.",
            "In a collective, the amount that is sent must be exactly the one that is expected.",
        )
    if found.subject == "layout":
        sent, into = (_layout(side and side.layout) for side in (ours.send, theirs.receive))
        return (
            f"{who} sent {sent} with {one.text}, and {whom} received it into {into} with "
            f"{other.text}. MPI copies memory, so the elements arrive in other places.",
            "Use one order on both sides, as with numpy.ascontiguousarray.",
        )
    place = f"collective number {mismatch.ordinal} of {comm_text(snapshot, mismatch.comm)}"
    if mismatch.made_by:
        kind = "file" if "File" in (one.function or "") else "window"
        place = f"collective call number {mismatch.ordinal} on one {kind}"
    if found.subject == "function":
        return (
            f"{who} called {one.text}, and {whom} called {other.text}, as {place}.",
            "All members must call the same collectives in the same order.",
        )
    if found.subject == "root":
        gave = f"rank {ours.root} as the root", f"rank {theirs.root}"
    else:
        gave = _reduction(ours.reduction), _reduction(theirs.reduction)
    return (
        f"{who} gave {gave[0]} in {one.text}, and {whom} gave {gave[1]} in {other.text}, "
        f"in {place}.",
        f"All members must give the same {'root' if found.subject == 'root' else 'operation'}.",
    )


def _types(difference: Difference, who: str, whom: str, one: Call, other: Call) -> tuple[str, str]:
    sent, read = difference.sent, difference.received
    in_python = one.in_python or other.in_python
    names = [
        "a pickled object" if call.pickles else basic.text(call.in_python)
        for call, basic in ((one, sent), (other, read))
    ]
    where = f" They differ from byte {difference.offset_bytes:,} on." * bool(
        difference.offset_bytes
    )
    if one.pickles != other.pickles:
        fix = "Use the lowercase method on both sides, or the uppercase one on both."
    elif is_raw(sent) or is_raw(read):
        fix = "If you mean to copy raw bytes, say so on both sides."
    else:
        same = "arrays the same dtype" if in_python else "sides the same type"
        fix = f"MPI does not convert: give both {same}."
    return (
        f"{who} sent {names[0]} with {one.text}, and {whom} read it as {names[1]} with "
        f"{other.text}.{where}",
        fix,
    )


def _layout(layout: str | None) -> str:
    order, shape = (layout or "C")[0], (layout or "")[1:].replace("x", " \u00d7 ")
    return f"a {shape} array in {'Fortran' if order == 'F' else 'C'} order"


def _reduction(name: str | None) -> str:
    return "an operation of the program's own" if name == "user" else str(name)
