"""Calls that MPI refused or could not carry out, whether or not the program went on."""

import re
from collections.abc import Iterator

import polars as pl

from mpiscope._wording import capitalized, listing, ranks_text
from mpiscope.analysis.checks.calls import (
    MOST_OF_A_KIND,
    Call,
    Calls,
    comm_text,
    library_text,
    newest,
    times_text,
)
from mpiscope.analysis.checks.faults import by_line
from mpiscope.analysis.checks.requests import truncations
from mpiscope.analysis.checks.windows import accesses_beyond
from mpiscope.analysis.finding import Finding, Severity, fault
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

# For each class that means a wrong argument: which arguments it is about, and what to change.
_WRONG_ARGUMENTS = {
    "BUFFER": (r"\w*(buf|buffer|addr)", "Give it a buffer, and another for each direction."),
    "COUNT": (r"\w*counts?|blocklength", "A count must not be negative, and must fit the data."),
    "TYPE": (r"\w*types?", "Give it a datatype that is committed and not freed."),
    "TAG": (r"\w*tag", "A tag must lie between 0 and MPI_TAG_UB."),
    "COMM": (r"\w*comm\w*", "Give it a communicator that this rank is in, and has not freed."),
    "RANK": ("dest|source|(target_)?rank", "A rank must be one of its communicator's, from 0."),
    "ROOT": ("root", "The root must be one of the communicator's ranks, from 0."),
    "GROUP": (r"\w*group\d?", "Give it a group that is not freed."),
    "OP": (r"op|datatype", "Give it an operation that is defined for that datatype."),
    "REQUEST": (r"\w*requests?", "Give it a request that is neither completed nor freed."),
    "TOPOLOGY": ("comm", "Give it a communicator that has this kind of topology."),
    "DIMS": (r"\w*dims|nnodes", "The dimensions must fit the number of ranks."),
    "ARG": ("", "Correct that argument."),
    "WIN": ("win", "Give it a window that is not freed."),
    "SIZE": ("size", "A size must not be negative."),
    "DISP": (
        r"\w*disp(_unit)?",
        "A displacement must not be negative, and a unit must be positive.",
    ),
    "LOCKTYPE": ("lock_type", "Give MPI_LOCK_SHARED or MPI_LOCK_EXCLUSIVE."),
    "ASSERT": ("assert", "Give 0, or modes that this call allows."),
    "AMODE": ("amode", "Give one of the modes for reading or writing."),
    "KEYVAL": (r"\w*keyval", "Give it a key that is not freed."),
    "RMA_SYNC": ("", "Open an epoch with Fence, Lock or Start before it, and close that after."),
    "RMA_RANGE": ("target_(rank|disp|count)", "Stay within the target's part of the window."),
    "TRUNCATE": (r"(recv)?count|(recv|data)type", "Give the receive room for all that is sent."),
}
_PLAINLY_WRONG = re.compile(r"(?!\w*(buf|addr)\b)\w+=(-\d+|NULL)|\w+=MPI_\w+_NULL")
_INTERNALS = re.compile(r"^(.*\(\d+\)\.*: |Abort\(.*: |MPI_ERR_\w+: )")


def failed_calls(snapshot: Snapshot) -> Iterator[Finding]:
    faults = newest(snapshot, "faults")
    failed = faults.filter(pl.col("problem").is_in(["failed", "fatal"]))
    # Where a check has said what is wrong with a call, MPI's error adds nothing.
    explained = faults.filter(~pl.col("problem").is_in(["failed", "fatal", "uncompared", "unread"]))
    for checked in (explained, accesses_beyond(snapshot)) if failed.height else ():
        failed = failed.join(checked, on=["rank", "function", "site"], how="anti")
    calls = Calls(snapshot)
    for rows in by_line(calls, failed, "error")[:MOST_OF_A_KIND] if failed.height else ():
        if not _is_truncated_receive(snapshot, rows[0]):
            yield _finding(snapshot, calls, rows)


def _is_truncated_receive(snapshot: Snapshot, row: Row) -> bool:
    """Whether the stream has it, from which `truncated_receives` says more."""
    if row["problem"] == "fatal" or row["error"] not in ("MPI_ERR_TRUNCATE", "MPI_ERR_IN_STATUS"):
        return False
    return not truncations(snapshot).filter(rank=row["rank"], site=row["site"]).is_empty()


def _finding(snapshot: Snapshot, calls: Calls, rows: list[Row]) -> Finding:
    first = rows[0]
    call: Call = first["call"]
    ranks, count = {row["rank"] for row in rows}, sum(row["count"] for row in rows)
    error, is_fatal = first["error"] or "an error", first["problem"] == "fatal"
    pattern, fix = _WRONG_ARGUMENTS.get(error.removeprefix("MPI_ERR_"), (None, ""))
    reason = _INTERNALS.sub("", ((first["text"] or "").strip().splitlines() or [""])[-1])
    message = f"{capitalized(call.text)} failed on {ranks_text(ranks)} with {error}"
    message += f" ({reason.strip().rstrip('.')})" * bool(reason)
    message += ", and MPI ended the job." if is_fatal else "."
    if given := _arguments_text(snapshot, first, pattern):
        message += f" {'Rank ' + str(first['rank']) if len(ranks) > 1 else 'It'} gave {given}."
    senders = _senders(snapshot, calls, first) if error == "MPI_ERR_TRUNCATE" else []
    for rank, send in senders:
        message += f" Rank {rank} had last sent to it with {send.text}."
    message += times_text(snapshot, count) if count > len(ranks) else ""
    message += f" {fix}" * bool(fix) + library_text([call])
    # Programs and libraries try what may fail, such as opening a file, and then do without.
    severity: Severity = "warning" if not call.library or pattern is not None else "advice"
    if is_fatal or (pattern is not None and not call.library):
        severity = "error"
    sites = [call.site, *(send.site for _, send in senders)]
    involved = ranks.union(rank for rank, _ in senders)
    return fault("mpi_error", severity, involved, sites, first["time_ns"], message, ranks)


def _arguments_text(snapshot: Snapshot, row: Row, pattern: str | None) -> str:
    given: list[str] = [each for each in row["arguments"] or () if each]
    named = [each for each in given if re.fullmatch(pattern or "", each.partition("=")[0])]
    plain = [each for each in named or given if _PLAINLY_WRONG.fullmatch(each)]
    text = listing((plain if pattern is not None else []) or named or given)
    comms = latest_communicators(snapshot).filter(pl.col("comm").eq_missing(row["comm"]))
    if row["error"] in ("MPI_ERR_RANK", "MPI_ERR_ROOT") and text and comms.height:
        size = len(comms["remote"].fill_null(comms["members"])[0])
        text += f", and {comm_text(snapshot, row['comm'])} has {ranks_text(range(size))}"
    return text


def _senders(snapshot: Snapshot, calls: Calls, row: Row) -> list[tuple[int, Call]]:
    """The rank whose message was too long, if only one had a message under way to this one."""
    channels = newest(snapshot, "channels").drop_nulls(["peer", "tag"])
    taken = channels.filter(rank=row["rank"]).select("comm", "tag", "received", rank="peer")
    under_way = (
        channels.filter(peer=row["rank"])
        .drop("received")
        .join(taken, on=["comm", "rank", "tag"], how="left")
        .filter(pl.col("sent") > pl.col("received").fill_null(0))
    )
    is_receive = re.search("recv|Wait|Test", row["call"].function or "", re.IGNORECASE)
    if under_way.height != 1 or not is_receive:
        return []
    rank, function, site = under_way["rank", "function", "site"].row(0)
    return [(rank, calls.at(function, site))]
