"""A recording as an OTF2 archive, with the recording's nanoseconds as its timestamps."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import otf2
import polars as pl
from _otf2 import Error as LibraryError

from mpiscope._errors import Error
from mpiscope._wording import bytes_text, count_text, printable
from mpiscope.export.new_file import new_directory
from mpiscope.export.operations import CALL, Step
from mpiscope.export.otf2_definitions import Definitions, collective_op
from mpiscope.export.spans import TRACK, spans
from mpiscope.export.trace import Trace
from mpiscope.recording import Row

HOW_TO_OPEN = "Open its traces.otf2 in Vampir."

_TICKS_A_SECOND = 10**9
# Each location holds at least one chunk in memory. This is the smallest that the library allows.
_CHUNK_BYTES = 256 * 1024
# More than is written for a span, for a step, and for the files and definitions of a track.
_SPAN_BYTES, _STEP_BYTES, _TRACK_BYTES = 64, 48, 32 * 1024


def write(trace: Trace, path: Path) -> str:
    with new_directory(path):
        steps = trace.operations()
        by_call = steps.group_by(CALL).agg(steps=pl.struct(pl.exclude(CALL)))
        table = spans(trace).join(by_call, on=CALL, how="left", maintain_order="left")
        if table.is_empty() and trace.ranks().is_empty():
            raise Error("No rank has reported, and OTF2 needs one. Export a run that used MPI.")
        size = _SPAN_BYTES * table.height + _STEP_BYTES * steps.height
        _check_room(path, size + _TRACK_BYTES * (table.n_unique(TRACK) + 1))
        with _new_archive(path) as archive:
            _write_events(trace, archive, table)
            _describe(trace, archive, table)
    sends = steps["step"].is_in([Step.SEND, Step.SEND_POST]).sum()
    return f"{count_text(trace.call_count, 'call')} and {count_text(int(sends), 'message')}"


def _check_room(path: Path, size: int) -> None:
    """The library aborts the process if a large write fails. Unlike a look at the free space,
    taking the room for a moment also heeds quotas and limits."""
    try:
        with tempfile.TemporaryFile(dir=path) as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise OSError(f"it may take {bytes_text(size)} ({error.strerror})") from None


@contextlib.contextmanager
def _new_archive(path: Path) -> Iterator[Any]:
    archive = None
    try:
        archive = otf2.writer.Writer(
            str(path), timer_resolution=_TICKS_A_SECOND, chunk_size_events=_CHUNK_BYTES
        )
        yield archive
        archive.close()
    except LibraryError as error:
        raise OSError(f"the OTF2 library failed ({error.name}), as on a full disk") from None
    finally:
        # Its destructor would write out an archive that was given up, or close one a second time.
        if archive is not None:
            archive._handle = None


def _write_events(trace: Trace, archive: Any, table: pl.DataFrame) -> None:
    definitions = Definitions(archive, trace, table)
    rows = trace.rows(table, "events")
    for track, its_rows in itertools.groupby(rows, lambda row: [row[name] for name in TRACK]):
        generation, rank, name = track
        # Spans on one location must nest. One that does not goes to the next location.
        locations: list[_Location] = []
        for row in its_rows:
            location = next((each for each in locations if each.has_room(row)), None)
            if location is None:
                numbered = f"{name} ({len(locations) + 1})" if locations else name
                events = definitions.event_writer(generation, rank, numbered)
                locations.append(location := _Location(events, definitions))
            location.enter(row)
        for location in locations:
            location.leave_while(lambda row: True)


def _describe(trace: Trace, archive: Any, table: pl.DataFrame) -> None:
    archive.creator = "mpiscope"
    gaps = (f"Incomplete: {gap}" for gap in trace.gaps())
    archive.description = printable("\n".join([trace.name, *gaps]))
    # The package has no other way to date the first event, and would give it the present date.
    started, first_ns = trace.started(), table.select(pl.min("start_ns").fill_null(0)).item()
    archive._realtime_timestamp = started.timestamp() + first_ns / 1e9 if started else 0


class _Location:
    """Writes spans, which come in the order of their starts, as the events of one location."""

    def __init__(self, events: Any, definitions: Definitions) -> None:
        self._events, self._definitions = events, definitions
        self._open: list[Row] = []

    def has_room(self, span: Row) -> bool:
        """Leaves the spans that have ended before this one, and tells whether it nests."""
        self.leave_while(lambda row: row["end_ns"] <= span["start_ns"])
        return not self._open or span["end_ns"] <= self._open[-1]["end_ns"]

    def enter(self, span: Row) -> None:
        region, attributes = self._definitions.region(span), self._definitions.attributes(span)
        self._events.enter(span["start_ns"], region, attributes)
        for step in span["steps"] or ():
            if step["step"] < Step.SEND_COMPLETE:
                self._write_step(span["start_ns"], span["generation"], step)
        self._open.append(span)

    def leave_while(self, has_ended: Callable[[Row], bool]) -> None:
        while self._open and has_ended(self._open[-1]):
            span = self._open.pop()
            for step in span["steps"] or ():
                if step["step"] >= Step.SEND_COMPLETE:
                    self._write_step(span["end_ns"], span["generation"], step)
            self._events.leave(span["end_ns"], self._definitions.region(span))

    def _write_step(self, time_ns: int, generation: int, step: Row) -> None:
        events, request, tag = self._events, step["request"], step["tag"]
        sent, received = step["sent_bytes"] or 0, step["received_bytes"] or 0
        comm, peer = self._definitions.comm_and_rank(generation, step)
        op = collective_op(step["function"])
        match step["step"]:
            case Step.SEND:
                events.mpi_send(time_ns, peer, comm, tag, sent)
            case Step.SEND_POST:
                events.mpi_isend(time_ns, peer, comm, tag, sent, request)
            case Step.SEND_COMPLETE:
                events.mpi_isend_complete(time_ns, request)
            case Step.RECEIVE:
                events.mpi_recv(time_ns, peer, comm, tag, received)
            case Step.RECEIVE_POST:
                events.mpi_irecv_request(time_ns, request)
            case Step.RECEIVE_COMPLETE:
                events.mpi_irecv(time_ns, peer, comm, tag, received, request)
            case Step.COLLECTIVE_BEGIN if op is not None:
                events.mpi_collective_begin(time_ns)
            case Step.COLLECTIVE_END if op is not None:
                events.mpi_collective_end(time_ns, op, comm, peer, sent, received)
            case Step.COLLECTIVE_POST if op is not None:
                events.non_blocking_collective_request(time_ns, request)
            case Step.COLLECTIVE_COMPLETE if op is not None:
                events.non_blocking_collective_complete(
                    time_ns, op, comm, peer, sent, received, request
                )
