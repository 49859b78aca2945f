"""Which rank died first, of what and where; and ranks that exited without finalizing MPI."""

import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from mpiscope._wording import bytes_text, capitalized, count_text, place_text, ranks_text
from mpiscope.analysis.checks.calls import Calls, newest
from mpiscope.analysis.finding import Finding, Severity, Site, fault
from mpiscope.analysis.hangs.causes import hang_after_ns
from mpiscope.analysis.hangs.deaths import ended_by_crash
from mpiscope.analysis.hangs.evidence import Rank, gather
from mpiscope.analysis.query.names import is_function
from mpiscope.analysis.query.paths import Frame, frame_text, frames_of
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

_SIGNALS = {
    signal.SIGSEGV: ("a segmentation fault", "Look for a bad index or pointer, or freed memory."),
    signal.SIGBUS: ("a bus error", "Look for a mapped file that shrank, or a full /dev/shm."),
    signal.SIGFPE: ("an arithmetic error", "Look for a division of integers by zero."),
    signal.SIGILL: ("an illegal instruction", "The code may be built for another processor."),
    signal.SIGABRT: ("abort()", "A failed assertion or a spoiled heap will have printed why."),
}
_SYSTEM = ("libc", "libpthread", "libffi", "python")
_TOGETHER_NS = 400_000_000
_MOST_FRAMES = 30
_ENDS_MPI = ("fatal", "before_init", "after_finalize")


class _Death(NamedTuple):
    """`what` follows the rank, and is the same for ranks that died alike."""

    what: str
    details: str
    sites: list[Site | None]
    path: Sequence[Frame] = ()
    kind: str = "crash"
    severity: Severity = "error"


def crashes(snapshot: Snapshot) -> Iterator[Finding]:
    endings = _endings(snapshot)
    if not endings:
        return
    calls = Calls(snapshot)
    if unfinalized := [row for row in endings if _only_lacks_finalize(row)]:
        yield _missing_finalize(snapshot, calls, unfinalized)
    together = _silent_together(endings)
    # The launcher's victims mostly wait in MPI for the rank that went first.
    first = next((row for row in together if row["function"] is None), endings[0])
    endings = [first, *(row for row in endings if row is not first)]
    refused = newest(snapshot, "faults").filter(pl.col("problem").is_in(_ENDS_MPI))["rank"]
    # An error that MPI ended the job for has a finding of its own.
    if _only_lacks_finalize(first) or (first["rank"] in refused and first["cause"] != "signal"):
        return
    if (death := _death(snapshot, calls, first)) is None:
        return
    if together and (finding := _reserved_rank_crash(snapshot, together)):
        yield finding
        return
    same = ("cause", "code", "error", "error_line", "path", "site")
    alike = [row["rank"] for row in endings[1:] if all(row[name] == first[name] for name in same)]
    alike = alike if first["cause"] != "unknown" else []
    message = f"Rank {first['rank']} {death.what}."
    if alike:
        message += f" So did {ranks_text(alike)}, after it."
    elif together[1:]:
        others = ranks_text(row["rank"] for row in together if row is not first)
        message += f" That is likely and not certain, since {others} went at the same moment."
        death = death._replace(severity="warning")
    elif endings[1:]:
        message += " It was the first to end."
    if together and snapshot.info.get("reserved") and death.kind == "crash":
        message += " A reserved rank, which is not recorded, may have gone before it."
        death = death._replace(severity="warning")
    message += f" {death.details}" * bool(death.details)
    stack = [f"  {frame_text(frame)}" for frame in death.path[-_MOST_FRAMES:]]
    if first["traceback"] or stack[1:]:
        message += "\n" + (first["traceback"] or "\n".join(stack)).rstrip()
    ranks = [first["rank"], *alike]
    yield fault(
        death.kind,
        death.severity,
        ranks,
        death.sites,
        first["time_ns"],
        message,
        [first["rank"]],
        [death.path],
    )


def _endings(snapshot: Snapshot) -> list[Row]:
    """The ranks that have ended badly, the earliest first, with the columns of their exception."""
    ranks, endings = newest(snapshot, "ranks"), newest(snapshot, "endings")
    if endings.is_empty() and ranks["error"].null_count() == ranks.height:
        return []
    by_rank = {row["rank"]: row for row in endings.to_dicts()}
    found = []
    raised = ["error", "error_file", "error_line", "traceback"]
    ranks = ranks.with_columns(tried_to_finalize=is_function(snapshot, "MPI_Finalize"))
    for rank in ranks.select(
        "rank", "exit_ns", "since_ns", "tried_to_finalize", *raised
    ).to_dicts():
        row = by_rank.get(rank["rank"])
        if row is not None and row["expected"]:
            continue
        # An MPI_Finalize that has failed has a finding of its own.
        if row is not None and row["cause"] == "exit" and rank["tried_to_finalize"]:
            row["mpi_up"] = False
        # An engine outlives its exceptions, and a script may wait in MPI_Finalize after its own.
        script_has_ended = rank["exit_ns"] is not None and (row is not None or not snapshot.live)
        if rank["error"] and (script_has_ended or (row is not None and row["cause"] == "abort")):
            row = dict.fromkeys(endings.columns) | rank | {"cause": "exception"}
            row["time_ns"] = rank["exit_ns"] or rank["since_ns"] or 0
        elif row is not None:
            row |= dict.fromkeys(raised)
        found += [row] if row is not None else []
    return sorted(found, key=lambda row: row["time_ns"])


def _silent_together(endings: list[Row]) -> list[Row]:
    """The first ranks to end, if they left no word. A launcher may kill the others before the
    kernel has taken the first one apart, so the order in which they hung up proves nothing."""
    if endings[0]["cause"] != "unknown":
        return []
    until_ns = endings[0]["time_ns"] + _TOGETHER_NS
    return [row for row in endings if row["cause"] == "unknown" and row["time_ns"] < until_ns]


def _reserved_rank_crash(snapshot: Snapshot, silent: list[Row]) -> Finding | None:
    """The launcher reports a signal of which a rank of the program would have left word."""
    number = (snapshot.info.get("exit_status") or 0) % 128
    if not (snapshot.info.get("reserved") and ended_by_crash(snapshot) and number in _SIGNALS):
        return None
    message = (
        f"A process died of {signal.Signals(number).name}, and the launcher ended the program. It "
        "was most likely a reserved rank, since no rank of the program recorded that signal. Look "
        "for the fault in the tool's serve."
    )
    ranks = sorted(row["rank"] for row in silent)
    return fault("crash", "warning", ranks, [], silent[0]["time_ns"], message, [], [])


def _only_lacks_finalize(row: Row) -> bool:
    return row["cause"] == "exit" and row["code"] == 0 and row["mpi_up"] and not row["engine"]


def _missing_finalize(snapshot: Snapshot, calls: Calls, endings: list[Row]) -> Finding:
    ranks = [row["rank"] for row in endings]
    last = calls.at(*newest(snapshot, "ranks").filter(rank=ranks[0])["function", "site"].row(0))
    line, where = _place(frames_of(snapshot, endings[0]["path"]))
    message = (
        f"{capitalized(ranks_text(ranks))} exited{where if line else ''} without MPI_Finalize, "
        f"after {last.text}. Call it on every path out of the program, and finalize each session: "
        "the launcher may otherwise end the other ranks before they are done."
    )
    return fault("mpi_error", "error", ranks, [line, last.site], endings[0]["time_ns"], message)


def _place(path: Sequence[Frame]) -> tuple[Site | None, str]:
    """The innermost line of the user's own code, and the words for it and what ran below it."""
    own = [at for at, frame in enumerate(path) if frame.library is None and frame.file]
    frame = path[own[-1]] if own else None
    line = Site(frame.file or "", frame.line) if frame else None
    below = [each for each in path[own[-1] + 1 if own else 0 :] if each.library not in _SYSTEM]
    inside = f", inside {frame_text(below[-1])}" if below else ""
    if frame is not None and frame.line is None:
        return line, f" in {frame_text(frame)}{inside}"
    return line, (f" at {place_text(*line)}" if line else "") + inside


def _death(snapshot: Snapshot, calls: Calls, row: Row) -> _Death | None:
    if row["cause"] == "exception":
        return _exception(row)
    if row["cause"] == "unknown":
        return _unexplained(snapshot, calls, row)
    call, path = calls.at(row["function"], row["site"]), frames_of(snapshot, row["path"])
    if row["cause"] == "abort":
        fix = "It will have printed why, or the lines before it show the reason."
        what = f"ended the job with {call.text}, and the error code {row['code']}"
        return _Death(what, fix, [call.site], call.site.path if call.site else ())
    line, where = _place(path)
    # Python's frames are the only ones left in a stack that ends in compiled code of the user's.
    lines = [Site(each.file or "", each.line) for each in path if not (each.library or each.native)]
    if call.function:
        line, where = call.site or line, f" inside {call.text}"
    elif lines and lines[-1] != line:
        where += f", called from {place_text(*lines[-1])}"
    sites = [line, *lines[-1:]]
    if row["cause"] == "exit":
        if row["engine"] or not (row["mpi_up"] or call.function):
            return None
        what = f"exited with status {row['code']}{where}, without MPI_Finalize"
        return _Death(what, _arguments(row), sites, path)
    name, fix = _SIGNALS.get(row["code"], ("a signal", ""))
    code = signal.Signals(row["code"]).name if row["code"] in _SIGNALS else row["code"]
    if row["code"] == signal.SIGSEGV and row["address"] is not None:
        fix = f"It touched the address {row['address'] % 2**64:#x}. {fix}"
    # Any call may move the data of a pending request, and so trip over its buffer.
    pending = newest(snapshot, "pending").filter(pl.col("waiter").is_null(), rank=row["rank"])
    if call.function and pending.height:
        oldest = calls.at(*pending.sort("posted_ns")["function", "site"].row(0))
        fix += (
            f" It had {count_text(pending.height, 'request')} pending, first that of {oldest.text}."
        )
        sites.append(oldest.site)
    if call.function and not snapshot.info.get("check"):
        fix += " With --check, buffers that are too short or freed too early are found."
    return _Death(
        f"died of {name} ({code}){where}", f"{_arguments(row)} {fix}".strip(), sites, path
    )


def _arguments(row: Row) -> str:
    given = ", ".join(filter(None, row["arguments"] or ()))
    return f"The call's arguments were {given}." if given else ""


def _exception(row: Row) -> _Death | None:
    name, _, detail = row["error"].partition(": ")
    if name == "KeyboardInterrupt":
        return None
    site = Site(row["error_file"], row["error_line"]) if row["error_file"] else None
    detail = detail.partition("\n")[0][:200].removesuffix(", error stack:").strip()
    what = f"ended with {name}" + f" ({detail})" * bool(detail)
    kind = "out_of_memory" if name.endswith("MemoryError") else "crash"
    return _Death(what + (f" at {place_text(*site)}" if site else ""), "", [site], kind=kind)


def _unexplained(snapshot: Snapshot, calls: Calls, row: Row) -> _Death | None:
    """A rank that is killed leaves no word, and neither do those of a job that the user ends."""
    rank = gather(snapshot, hang_after_ns(snapshot)).ranks[row["rank"]]
    status = snapshot.info.get("exit_status")
    is_killed = ended_by_crash(snapshot)
    # A launcher that is told to end gives 1, 255 or the signal's number.
    has_exited = status in range(3, 128) and status != signal.SIGTERM
    on_its_own = (is_killed or has_exited) and not snapshot.info.get("stopped")
    if not (row["oom_kill"] or rank.died or row["engine"] or on_its_own):
        return None
    call = calls.at(row["function"], row["site"])
    path = frames_of(snapshot, rank.stacks[0]["path"]) if rank.stacks else []
    line, where = _place(path)
    last = calls.at(None, rank.row["site"])._replace(function=rank.row["function"])
    if call.function:
        line, where = call.site, f"It was inside {call.text}. {_arguments(row)}"
    elif line is not None:
        where = f"It was last seen{where}."
    else:
        line, where = last.site, f"Its last call was {last.text}."
    if row["oom_kill"]:
        details = f"{where} {_memory_text(snapshot, rank)}"
        severity: Severity = "error" if row["oom_kill"] == "cgroup" else "warning"
        what = "was killed by the kernel for lack of memory"
        return _Death(what, details, [line], path, "out_of_memory", severity)
    what = "was killed, or left through _exit, without MPI_Finalize"
    if is_killed and status != 255:
        what = f"was killed by {signal.Signals(status % 128).name}"  # type: ignore[operator]
    is_sure = rank.died and not rank.presumed_crashed
    return _Death(what, where.strip(), [line], path, severity="error" if is_sure else "warning")


def _memory_text(snapshot: Snapshot, rank: Rank) -> str:
    fix = "Hold less at once, or ask for more memory, or put fewer ranks on a node."
    samples = snapshot.summary("memory").filter(generation=rank.row["generation"], rank=rank.number)
    if samples.is_empty():
        return fix
    last = samples.sort("end_ns").row(-1, named=True)
    text = f"When last measured it held {bytes_text(last['rss_bytes'])}"
    if last["limit_bytes"]:
        whose = "node has" if last["cgroup"] is None else "cgroup allows"
        text += f", and its {whose} {bytes_text(last['limit_bytes'])}"
    return f"{text}. {fix}"
