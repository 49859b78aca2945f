"""Objects that pile up, by the line that made them."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import polars as pl

from mpiscope._wording import capitalized, count_text, ranks_text
from mpiscope.analysis.checks.calls import MOST_OF_A_KIND, Call, Calls, library_text, newest
from mpiscope.analysis.finding import Finding, Severity, fault
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

# How many of one line are a pile. MPICH has room for about 2,000 communicators, of which each
# window and each file takes one.
_MANY = {"communicator": 100, "window": 100, "file": 100}
_MANY_OTHERS = 1000
_EXHAUSTED = ["MPI_ERR_OTHER", "MPI_ERR_NO_MEM", "MPI_ERR_INTERN"]
_RISKS = {"advice": "", "warning": " MPI has room for only so many.", "error": " MPI then ran out."}
_FREED_BY = {
    "communicator": "MPI_Comm_free",
    "datatype": "MPI_Type_free",
    "group": "MPI_Group_free",
    "window": "MPI_Win_free",
    "file": "MPI_File_close",
    "request": "MPI_Request_free",
}


def leaked_objects(snapshot: Snapshot) -> Iterator[Finding]:
    objects, ranks = newest(snapshot, "objects"), newest(snapshot, "ranks")
    finished = set(ranks.filter(state="finished")["rank"])
    # A few that are left at the end do no harm, so only a checked run mentions them.
    mentions_few = bool(snapshot.info.get("check")) and len(finished) == ranks.height
    if not mentions_few and objects["live"].sum() < min(_MANY.values()):
        return
    calls = Calls(snapshot)
    sites = objects.group_by("kind", "function", "site").agg("rank", "live", "time_ns")
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in sites.sort("kind", "site").to_dicts():
        groups[row["kind"], calls.at(row["function"], row["site"]).line].append(row)
    # A line that has made a pile, and then fails for no wrong argument, has run out.
    errors = newest(snapshot, "faults").filter(pl.col("error").is_in(_EXHAUSTED))
    failed = {calls.at(*row).line for row in errors["function", "site"].unique().rows()}
    found = []
    for rows in groups.values():
        kind, call = rows[0]["kind"], calls.at(rows[0]["function"], rows[0]["site"])
        live: Counter[int] = Counter()
        for row in rows:
            for rank, count in zip(row["rank"], row["live"], strict=True):
                live[rank] += count
        # A few for each other rank are no pile.
        many = _MANY.get(kind) or max(_MANY_OTHERS, 4 * ranks.height)
        piling = [rank for rank, count in live.items() if count >= many]
        is_programs = not (call.library or call.pickles) and call.site is not None
        if piling or (mentions_few and is_programs and kind in _FREED_BY):
            held = {rank: live[rank] for rank in piling or live}
            severity: Severity = "advice" if not piling else "warning"
            if piling and call.line in failed:
                severity = "error"
            ended = not snapshot.live or finished.issuperset(held)
            message = _message(kind, call, held, ended, severity)
            time_ns = min(min(row["time_ns"]) for row in rows)
            finding = fault("leaked_object", severity, held, [call.site], time_ns, message)
            found.append((max(held.values()), finding))
    yield from (each for _, each in sorted(found, key=lambda each: -each[0])[:MOST_OF_A_KIND])


def _message(kind: str, call: Call, held: dict[int, int], ended: bool, severity: Severity) -> str:
    who, counts = capitalized(ranks_text(held)), set(held.values())
    amount = f"{'up to ' * (len(counts) > 1)}{count_text(max(counts), kind)}"
    verb = "ended with" if ended else "hold" if len(held) > 1 else "holds"
    if kind not in _FREED_BY:
        state, fix = "nothing has waited for", "Complete each with Wait or Test."
    else:
        method = "its Close()" if kind == "file" else "its Free()"
        state = "nothing has freed"
        fix = f"Free each with {method if call.in_python else _FREED_BY[kind]} when it has served"
        fix += ": Python's garbage collector does not." if call.in_python else "."
    each = " each" * (len(held) > 1)
    what = f"{who} {verb} {amount}{each} from {call.text}, which {state}."
    return f"{what}{_RISKS[severity]} {fix}{library_text([call])}"
