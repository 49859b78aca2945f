"""What ranks have found wrong by themselves: misuse of buffers, requests, types and threads."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from mpiscope._wording import capitalized, count_text, place_text, ranks_text
from mpiscope.analysis.checks.calls import (
    MOST_OF_A_KIND,
    Call,
    Calls,
    library_text,
    newest,
    times_text,
)
from mpiscope.analysis.finding import Finding, Severity, fault
from mpiscope.recording import Row
from mpiscope.recording.codes import THREAD_LEVELS
from mpiscope.recording.snapshot import Snapshot


class _Words(NamedTuple):
    """`what` follows the ranks, and has the fields that `local_faults` fills in."""

    kind: str
    what: str
    fix: str
    severity: Severity = "error"


_OWN_BUFFER = "Give each request a buffer of its own, or wait for the first before the second."
_WORDS = {
    "before_init": _Words("mpi_error", "called {call} before MPI_Init", "Initialize MPI first."),
    "after_finalize": _Words(
        "mpi_error",
        "called {call} after MPI_Finalize",
        "Finalize MPI last, after all objects that free its handles are gone.",
    ),
    "not_main_thread": _Words(
        "mpi_error",
        "called {call} from a second thread, although MPI runs at {level}",
        "Call MPI only from the thread that initialized it, or ask for MPI_THREAD_MULTIPLE.",
    ),
    "concurrent_threads": _Words(
        "mpi_error",
        "called {call} while another thread was in {other}, although MPI runs at {level}",
        "Hold one lock around all MPI calls, or ask for MPI_THREAD_MULTIPLE.",
    ),
    "modified": _Words(
        "buffer_modified",
        "changed the buffer of {call} before {other} had completed the request, so the receiver "
        "may get the old values, the new ones or both",
        "Wait before you write to it, or send a copy and keep that until then.",
    ),
    "freed": _Words(
        "buffer_freed",
        "released the buffer of {call}{at_other} while its request was pending, so MPI may use "
        "memory that is something else's by then",
        "Keep the request and its buffer until you have waited for it.",
    ),
    "out_of_scope": _Words(
        "buffer_freed",
        "gave {call} a local variable of a function that had returned when {other} completed the "
        "request",
        "Wait before that function returns, or use memory that lasts longer.",
    ),
    "receive_into_receive": _Words(
        "buffer_overlap",
        "gave {call} a buffer that shares {value} bytes with that of the pending {other}",
        _OWN_BUFFER,
    ),
    "receive_into_send": _Words(
        "buffer_overlap",
        "received with {call} into {value} bytes that the pending {other} was still sending",
        _OWN_BUFFER,
    ),
    "send_from_receive": _Words(
        "buffer_overlap",
        "sent with {call} from {value} bytes that the pending {other} was still receiving into",
        _OWN_BUFFER,
    ),
    "aliased": _Words(
        "buffer_overlap",
        "gave {call} a send buffer and a receive buffer that share {value} bytes",
        "If they are meant to be one, use MPI_IN_PLACE or Sendrecv_replace. If not, a count or a "
        "type is too large for one of them.",
    ),
    "self_overlap": _Words(
        "buffer_overlap",
        "received with {call} into a datatype that covers some bytes twice",
        "Make the type's stride or extent at least as long as its blocks.",
    ),
    "null_buffer": _Words(
        "mpi_error", "gave {call} a null pointer as its buffer", "Allocate the buffer first."
    ),
    "short_buffer": _Words(
        "mpi_error",
        "gave {call} arguments that take {value} bytes, but a buffer of at most {other_value}",
        "Correct the count or the type, or make the buffer larger.",
    ),
    "short_receive_buffer": _Words(
        "mpi_error",
        "told {call} that it has room for {value} bytes, but its buffer has at most {other_value}",
        "Correct the count or the type, or a longer message will overwrite other memory.",
        "warning",
    ),
    "uncommitted_type": _Words(
        "mpi_error",
        "gave {call} a datatype from {other} that was never committed",
        "Commit it before you use it.",
    ),
    # A library that calls PMPI functions may have made another with the same handle.
    "freed_type": _Words(
        "mpi_error",
        "gave {call} a datatype that {other} had freed",
        "Free it after its last use.",
        "warning",
    ),
    "started_twice": _Words(
        "mpi_error",
        "started the request of {other} with {call} while it was still active",
        "Wait for it before you start it again.",
    ),
    "not_persistent": _Words(
        "mpi_error",
        "gave {call} the request of {other}, which is not persistent",
        "Make it with one of the _init calls.",
    ),
    "listed_twice": _Words(
        "mpi_error",
        "gave {call} the request of {other} twice",
        "Keep each request in a place of its own.",
    ),
    "freed_receive": _Words(
        "mpi_error",
        "freed the pending request of {other} with {call}, and so cannot know when its data is in",
        "Wait for it instead.",
        "warning",
    ),
    "dropped_collective": _Words(
        "mpi_error",
        "gave {call} the pending request of {other}, which a collective does not allow",
        "Wait for it instead.",
    ),
    "no_epoch": _Words(
        "mpi_error",
        "called {call} outside any epoch of its window",
        "Open one first, with Fence, Lock or Start.",
    ),
    "open_epoch": _Words(
        "mpi_error",
        "called {call} while an epoch of the window was still open{after_other}",
        "Close it first, with Fence, Unlock or Complete.",
    ),
    "before_window": _Words(
        "mpi_error",
        "gave {call} the displacement {value}, which lies before the window",
        "Displacements count from 0.",
    ),
    "target_mismatch": _Words(
        "count_mismatch",
        "moved {value} bytes into room for {other_value} with {call}",
        "Give the origin and the target the same count and type.",
    ),
}
_UNCHECKED = {
    "uncompared": "were not compared in full, because a rank had more kinds than it has room for",
    "unread": "had a buffer that was not checked: it is a GPU's, too scattered, or one of too many",
}


def by_line(calls: Calls, faults: pl.DataFrame, *also_by: str) -> list[list[Row]]:
    """The rows of one problem on the same lines together, each with its `call` and `other`."""
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in faults.sort("time_ns").to_dicts():
        call = row["call"] = calls.at(row["function"], row["site"])
        other = row["other"] = calls.at(row["other_function"], row["other_site"])
        groups[row["problem"], call.line, other.line, *(row[name] for name in also_by)].append(row)
    return list(groups.values())


def local_faults(snapshot: Snapshot) -> Iterator[Finding]:
    faults = newest(snapshot, "faults").filter(pl.col("problem").is_in(list(_WORDS)))
    for rows in by_line(Calls(snapshot), faults)[: 4 * MOST_OF_A_KIND] if faults.height else ():
        first, words = rows[0], _WORDS[rows[0]["problem"]]
        call: Call = first["call"]
        other: Call = first["other"]
        level = THREAD_LEVELS[(first["value"] or 0) % len(THREAD_LEVELS)]
        what = words.what.format(
            call=call.text,
            other=other.text,
            at_other=_where_released(call, other),
            after_other=f" after {other.text}" if other.function else "",
            value=f"{first['value'] or 0:,}",
            other_value=f"{first['other_value'] or 0:,}",
            level=f"MPI_THREAD_{level.upper()}",
        )
        ranks, count = {row["rank"] for row in rows}, sum(row["count"] for row in rows)
        times = times_text(snapshot, count) if count > len(ranks) else ""
        message = f"{capitalized(ranks_text(ranks))} {what}.{times} {words.fix}"
        message += library_text([call])
        sites = [call.site, other.site]
        yield fault(words.kind, words.severity, ranks, sites, first["time_ns"], message)


def _where_released(call: Call, other: Call) -> str:
    if other.site is None:
        return ""
    return " on that same line," if other.site == call.site else f" at {place_text(*other.site)},"


def unchecked(snapshot: Snapshot) -> tuple[str, ...]:
    """The gaps of the checks."""
    faults = newest(snapshot, "faults")
    gaps = []
    if (unlisted := faults.filter(problem="unlisted")).height:
        who = capitalized(ranks_text(unlisted["rank"]))
        gaps.append(
            f"{who} had no room to list {count_text(int(unlisted['count'].sum()), 'fault')}."
        )
    for problem, why in _UNCHECKED.items():
        if (rows := faults.filter(problem=problem)).is_empty():
            continue
        # mpi4py agrees on the sizes of pickles by itself.
        groups = [each for each in by_line(Calls(snapshot), rows) if not each[0]["call"].pickles]
        if count := sum(row["count"] for group in groups for row in group):
            gaps.append(f"{count_text(count, 'call')}, such as {groups[0][0]['call'].text}, {why}.")
    return tuple(gaps)
