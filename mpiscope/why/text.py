"""A report in words."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from mpiscope._wording import capitalized, distinct_names, printable, ranks_text, shortened
from mpiscope.analysis.hangs.stack_tree import Step, merge_steps, tree_lines
from mpiscope.analysis.query import paths
from mpiscope.protocol.batch import Frame
from mpiscope.why.report import Report, Thread, Verdict

_LONGEST_COMMAND = 100
_MOST_PLACES = 8
_STATES = {"unpaused": "probably blocked in the kernel", "stopped": "stopped by a signal"}


def report_text(report: Report) -> str:
    threads = [(rank.rank, thread) for rank in report.ranks for thread in rank.threads]
    names = distinct_names(f.file for _, t in threads for f in t.frames if f.library is None)
    chief = [(rank.rank, rank.threads[0]) for rank in report.ranks if rank.threads]
    others = [(rank.rank, thread) for rank in report.ranks for thread in rank.threads[1:]]
    lines = [f"Job: {shortened(report.command, _LONGEST_COMMAND)}"]
    if chief:
        lines.append(_summary(chief, names))
    lines += [_verdict_text(report), *_gaps(report)]
    for title, stacks in (("Stacks, outermost first:", chief), ("Other threads:", others)):
        if stacks:
            steps = [(rank, _steps(thread, names)) for rank, thread in stacks]
            lines += ["", title, *tree_lines(merge_steps(steps, ()), "  ")]
    return "\n".join(map(_one_line, lines))


def _one_line(text: str) -> str:
    return printable(text.replace("\n", " "))


def _summary(threads: Sequence[tuple[int, Thread]], names: Mapping[str, str]) -> str:
    """As in: ranks 0 and 1 wait in `Barrier` at app.py:9; rank 2 in `recv` at app.py:8."""
    groups = defaultdict(list)
    for rank, thread in threads:
        groups[thread.call is None, _where(thread, names)].append(rank)
    ordered = sorted(groups.items(), key=lambda group: (group[0][0], -len(group[1]), group[1]))
    parts: list[str] = []
    for (is_outside, where), ranks in ordered:
        is_one = len(ranks) == 1
        waits = "" if parts else " waits" if is_one else " wait"
        verb = (" is" if is_one else " are") if is_outside else waits
        parts.append(f"{ranks_text(ranks)}{verb} {where}")
    if len(parts) > _MOST_PLACES:
        rest = (rank for _, ranks in ordered[_MOST_PLACES:] for rank in ranks)
        parts[_MOST_PLACES:] = [f"{ranks_text(rest)} elsewhere"]
    return capitalized("; ".join(parts)) + "."


def _where(thread: Thread, names: Mapping[str, str]) -> str:
    words = {None: "outside MPI", "MPI": "in MPI"}.get(thread.call, f"in `{thread.call}`")
    if thread.state == "unpaused":
        # Without native frames, nothing says whether it is in MPI.
        words = "unresponsive"
    if (place := thread.place) is not None:
        words += f" at {_line(place, names)}" if place.line else f" under {_own(place, names)}"
    return words + (f", {_STATES[thread.state]}" if thread.state in _STATES else "")


def _line(frame: Frame, names: Mapping[str, str]) -> str:
    name = names.get(frame.file or "") or os.path.basename(frame.file or "")
    return f"{name}:{frame.line}" if frame.line else name


def _own(frame: Frame, names: Mapping[str, str]) -> str:
    line = _line(frame, names)
    return line if frame.function in (None, "<module>") else f"{frame.function} ({line})"


def _steps(thread: Thread, names: Mapping[str, str]) -> tuple[Step, ...]:
    steps: list[Step] = []
    for frame in thread.frames:
        if frame.library is None or frame == thread.place:
            steps.append(_own(frame, names) + (f"  {frame.code}" if frame.code else ""))
        else:
            steps.append(paths.Frame(frame.function, None, None, None, frame.library, None))
    return tuple(steps) or ("no frame could be read",)


def _verdict_text(report: Report) -> str:
    seen = [rank for rank in report.ranks if rank.threads and rank.moved is not None]
    still = "No rank was seen to move between two looks"
    match report.verdict:
        case Verdict.MOVING:
            moved = capitalized(ranks_text(rank.rank for rank in seen if rank.moved))
            rest = [rank.rank for rank in seen if not rank.moved]
            others = f", and {ranks_text(rest)} did not" if rest else ""
            return (
                f"{moved} moved between two looks{others}. The job may only be slow, "
                "though a loop that polls or never ends moves too."
            )
        case Verdict.OUTSIDE_MPI:
            outside = ranks_text(rank.rank for rank in seen if rank.threads[0].call is None)
            return (
                f"{still}. Look first at {outside}: "
                "a line outside MPI may be slow, come round again, or never end."
            )
        case Verdict.SAME_CALL:
            return (
                f"{still}, but all are in the same collective. It may be slow or come round "
                "again, or the ranks may disagree on its communicator or its arguments."
            )
        case Verdict.INCOMPLETE if not seen:
            return "No rank was seen in full at both looks."
        case Verdict.INCOMPLETE:
            return f"{still}, but not all were seen in full, and those may only be slow."
        case Verdict.PROBABLY_STUCK:
            return f"{still}, and all wait in MPI. The job is probably stuck."


def _gaps(report: Report) -> Iterator[str]:
    if absent := report.absent:
        yield f"Not seen: {ranks_text(absent)} of {report.size}, on other nodes or ended."
    elif report.size is None:
        yield "The launcher does not say how many ranks there are, so others may be missing."
    problems = defaultdict(list)
    for rank in report.ranks:
        if rank.problem:
            problems[rank.problem].append(rank.rank)
    for problem, ranks in problems.items():
        yield f"{capitalized(ranks_text(ranks))}: {problem}"
