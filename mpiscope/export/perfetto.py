"""A recording in Perfetto's own format, with the recording's nanoseconds as its timestamps."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, BinaryIO

import polars as pl
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackDescriptor, TrackEvent
from rich.progress import Progress

from mpiscope.analysis.query import tables
from mpiscope.export import trace
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

_PACKETS_A_WRITE = 10_000
_CALL_FACTS = (
    *("file", "line", "code", "comm", "peer", "root", "tag"),
    *("sent_bytes", "received_bytes", "repeats", "error"),
)
_MESSAGE_FACTS = ("source", "dest", "comm", "tag", "bytes")


@dataclass(frozen=True)
class Written:
    calls: int
    arrows: int
    gaps: tuple[str, ...]


def write_trace(snapshot: Snapshot, file: BinaryIO, progress: Progress) -> Written:
    task = progress.add_task("Pairing messages", total=None)
    arrows = trace.arrows(snapshot)
    total = snapshot.count_records(None, None) + 2 * arrows.table.height
    progress.update(task, description="Writing the trace", total=total)
    packets = _Packets(file)

    def write_ends(name: str, end: str, time: str, flows: str) -> None:
        for part in arrows.table.with_row_index("flow", offset=1).iter_slices():
            for row in part.iter_rows(named=True):
                track = packets.thread(row["generation"], row[end], row[f"{end}_thread"])
                event = packets.event(TrackEvent.TYPE_INSTANT, track, row[time])
                _describe(event, name, "message", row, _MESSAGE_FACTS)
                getattr(event, flows).append(row["flow"])
            progress.advance(task, part.height)

    # Perfetto keeps the file's order among equal times, so this one puts both ends of an arrow
    # inside their calls.
    write_ends("received", "dest", "received_ns", "terminating_flow_ids")
    calls = 0
    for batch, records in trace.call_batches(snapshot):
        calls += int(batch["repeats"].sum())
        _write_calls(packets, batch)
        progress.advance(task, records)
    _write_calls(packets, trace.calls_in_flight(snapshot))
    write_ends("sent", "source", "sent_ns", "flow_ids")

    _write_lanes(packets, "regions", tables.regions(snapshot).table, ("index", "calls", "mpi_ns"))
    lost = tables.drops(snapshot).table.filter(pl.col("count") > 0)
    spans = lost.with_columns(
        pl.col("start_ns").fill_null(0),
        pl.col("end_ns").fill_null(snapshot.now_ns),
        name=pl.format("lost {}", "name"),
    )
    _write_lanes(packets, "lost", spans, ("count", "stage"))
    gaps = (*trace.gaps(snapshot), *arrows.gaps)
    for gap in gaps:
        whole = {"start_ns": 0, "end_ns": snapshot.now_ns}
        packets.span(packets.track(gap, "Incomplete", None, 0), gap, "incomplete", whole, ())
    packets.flush()
    return Written(calls, arrows.table.height, gaps)


class _Packets:
    """Serialized traces add up to one trace, so the file is written in pieces."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._piece = Trace()
        self._tracks: dict[Hashable, int] = {}
        self._job = self.track(None, "MPI ranks", None, 0)

    def track(self, key: Hashable, name: str, parent: int | None, order: int) -> int:
        if key not in self._tracks:
            self._tracks[key] = len(self._tracks) + 1
            descriptor = TrackDescriptor(
                uuid=self._tracks[key],
                name=name,
                parent_uuid=parent,
                sibling_order_rank=order,
                child_ordering=TrackDescriptor.EXPLICIT,
            )
            self._piece.packet.add(track_descriptor=descriptor, trusted_packet_sequence_id=1)
        return self._tracks[key]

    def rank(self, generation: int | None, rank: int | None) -> int:
        if rank is None:
            return self._job
        name = f"rank {rank}, generation {generation}" if generation else f"rank {rank}"
        return self.track((generation, rank), name, self._job, rank)

    def thread(self, generation: int, rank: int, thread: int) -> int:
        key = (generation, rank, thread)
        return self._tracks.get(key) or self.track(
            key, f"thread {thread}", self.rank(generation, rank), thread
        )

    def event(self, kind: Any, track: int, time_ns: int) -> Any:
        if len(self._piece.packet) >= _PACKETS_A_WRITE:
            self.flush()
        # Perfetto has no times before zero.
        packet = self._piece.packet.add(timestamp=max(time_ns, 0), trusted_packet_sequence_id=1)
        event = packet.track_event
        event.type, event.track_uuid = kind, track
        return event

    def span(self, track: int, name: str, category: str, row: Row, facts: tuple[str, ...]) -> None:
        """Without an `end_ns`, Perfetto shows it as one that did not end."""
        begin = self.event(TrackEvent.TYPE_SLICE_BEGIN, track, row["start_ns"])
        _describe(begin, name, category, row, facts)
        if row.get("end_ns") is not None:
            self.event(TrackEvent.TYPE_SLICE_END, track, row["end_ns"])

    def flush(self) -> None:
        self._file.write(self._piece.SerializeToString())
        self._piece = Trace()


def _describe(event: Any, name: str, category: str, row: Row, facts: tuple[str, ...]) -> None:
    event.name = name
    event.categories.append(category)
    for fact in facts:
        value = row.get(fact)
        if isinstance(value, str):
            event.debug_annotations.add(name=fact, string_value=value)
        elif value is not None:
            event.debug_annotations.add(name=fact, int_value=value)


def _write_calls(packets: _Packets, calls: pl.DataFrame) -> None:
    for row in calls.iter_rows(named=True):
        track = packets.thread(row["generation"], row["rank"], row["thread"])
        packets.span(track, row["function"] or "unknown", row["family"] or "mpi", row, _CALL_FACTS)


def _write_lanes(packets: _Packets, kind: str, spans: pl.DataFrame, facts: tuple[str, ...]) -> None:
    """Spans on one track must nest and these need not, so each takes its rank's first free one."""
    busy_until: dict[int, dict[int, float]] = {}
    for row in spans.sort("start_ns").iter_rows(named=True):
        rank = packets.rank(row["generation"], row["rank"])
        lanes = busy_until.setdefault(rank, {})
        lane = next((lane for lane, end in lanes.items() if end <= row["start_ns"]), len(lanes))
        lanes[lane] = float("inf") if row["end_ns"] is None else row["end_ns"]
        track = packets.track((kind, rank, lane), kind, rank, -1)
        packets.span(track, row["name"] or kind, kind, row, facts)
