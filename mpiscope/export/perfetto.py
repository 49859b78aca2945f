"""A recording in Perfetto's own format, with the recording's nanoseconds as its timestamps."""

import itertools
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
from perfetto.protos.perfetto.trace import perfetto_trace_pb2
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    CounterDescriptor,
    TrackDescriptor,
    TrackEvent,
)

from mpiscope._wording import count_text
from mpiscope.export.new_file import new_file
from mpiscope.export.stacks import Stack
from mpiscope.export.trace import Trace, rank_name
from mpiscope.recording import Row

HOW_TO_OPEN = "Open it at https://ui.perfetto.dev."

_PACKETS_A_WRITE = 10_000
_CALL_COLUMNS = (
    *("file", "line", "code", "comm", "peer", "root", "tag"),
    *("sent_bytes", "received_bytes", "repeats", "error"),
)
_MESSAGE_COLUMNS = ("source", "dest", "comm", "tag", "bytes")
# Samples that follow each other may be this far apart, as the clocks are aligned anew between them.
_JITTER_NS = 100_000
# Where these tracks come among those of a rank, which are after its threads.
_SAMPLES, _MEMORY, _PVARS = range(2**30, 2**30 + 3)


def write(trace: Trace, path: Path) -> str:
    with new_file(path) as file:
        packets = _Packets(file)
        _write_calls(packets, trace)
        _write_spans(packets, "regions", trace.regions(), ("index", "calls", "mpi_ns"))
        _write_spans(packets, "lost", trace.losses(), ("count", "stage"))
        _write_samples(packets, trace.samples())
        _write_memory(packets, trace.rows(trace.memory(), "memory"))
        _write_pvars(packets, trace.rows(trace.pvars(), "pvars"))
        for gap in trace.gaps():
            whole = {"start_ns": 0, "end_ns": trace.end_ns}
            packets.span(packets.track(gap, "Incomplete", None, 0), gap, "incomplete", whole, ())
        packets.flush()
    calls = count_text(trace.call_count, "call")
    return f"{calls} and {count_text(trace.arrows.height, 'message arrow')}"


def _write_calls(packets: "_Packets", trace: Trace) -> None:
    def write_ends(name: str, end: str, time: str, flows: str) -> None:
        for flow, row in enumerate(trace.rows(trace.arrows, "messages"), 1):
            track = packets.thread(row["generation"], row[end], row[f"{end}_thread"])
            event = packets.event(TrackEvent.TYPE_INSTANT, track, row[time])
            _describe(event, name, "message", row, _MESSAGE_COLUMNS)
            getattr(event, flows).append(flow)

    # Perfetto keeps the file's order among equal times, so this one puts both ends of an arrow
    # inside their calls.
    write_ends("received", "dest", "received_ns", "terminating_flow_ids")
    for row in (row for calls in trace.calls() for row in calls.iter_rows(named=True)):
        track = packets.thread(row["generation"], row["rank"], row["thread"])
        packets.span(
            track, row["function"] or "unknown", row["family"] or "mpi", row, _CALL_COLUMNS
        )
    write_ends("sent", "source", "sent_ns", "flow_ids")


class _Packets:
    """Serialized traces add up to one trace, so the file is written in pieces."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._piece = perfetto_trace_pb2.Trace()
        self._tracks: dict[Hashable, int] = {}
        self._job = self.track(None, "MPI ranks", None, 0)

    def track(
        self, key: Hashable, name: str, parent: int | None, order: int, counter: Any = None
    ) -> int:
        if key not in self._tracks:
            self._tracks[key] = len(self._tracks) + 1
            descriptor = TrackDescriptor(
                uuid=self._tracks[key],
                name=name,
                parent_uuid=parent,
                sibling_order_rank=order,
                child_ordering=TrackDescriptor.EXPLICIT,
                counter=counter,
            )
            self._piece.packet.add(track_descriptor=descriptor, trusted_packet_sequence_id=1)
        return self._tracks[key]

    def rank(self, generation: int | None, rank: int | None) -> int:
        if rank is None:
            return self._job
        return self.track((generation, rank), rank_name(generation, rank), self._job, rank)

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

    def span(
        self, track: int, name: str, category: str, row: Row, columns: tuple[str, ...]
    ) -> None:
        """Without an `end_ns`, Perfetto shows it as one that did not end."""
        begin = self.event(TrackEvent.TYPE_SLICE_BEGIN, track, row["start_ns"])
        _describe(begin, name, category, row, columns)
        if row.get("end_ns") is not None:
            self.event(TrackEvent.TYPE_SLICE_END, track, row["end_ns"])

    def flush(self) -> None:
        self._file.write(self._piece.SerializeToString())
        self._piece = perfetto_trace_pb2.Trace()


def _describe(event: Any, name: str, category: str, row: Row, columns: tuple[str, ...]) -> None:
    event.name = name
    event.categories.append(category)
    for column in columns:
        value = row.get(column)
        if isinstance(value, str):
            event.debug_annotations.add(name=column, string_value=value)
        elif value is not None:
            event.debug_annotations.add(name=column, int_value=value)


def _write_spans(
    packets: _Packets, kind: str, spans: pl.DataFrame, columns: tuple[str, ...]
) -> None:
    """Spans on one track must nest and these need not, so each takes its rank's first free one."""
    busy_until: dict[int, dict[int, float]] = {}
    for row in spans.sort("start_ns").iter_rows(named=True):
        rank = packets.rank(row["generation"], row["rank"])
        levels = busy_until.setdefault(rank, {})
        level = next(
            (level for level, end in levels.items() if end <= row["start_ns"]), len(levels)
        )
        levels[level] = float("inf") if row["end_ns"] is None else row["end_ns"]
        track = packets.track((kind, rank, level), kind, rank, -1)
        packets.span(track, row["name"] or kind, kind, row, columns)


def _write_samples(packets: _Packets, samples: Iterable[tuple[Row, Stack]]) -> None:
    """A flame chart for each thread: a frame lasts for as long as samples in a row have it."""

    def track_of(sample: tuple[Row, Stack]) -> int:
        row, _ = sample
        rank = packets.rank(row["generation"], row["rank"])
        name = f"samples of {row['thread']}"
        return packets.track(("samples", rank, row["tid"]), name, rank, _SAMPLES)

    def change(track: int, old: Stack, new: Stack, time_ns: int) -> None:
        pairs = zip(old, new, strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        for _ in old[kept:]:
            packets.event(TrackEvent.TYPE_SLICE_END, track, time_ns)
        for frame in new[kept:]:
            event = packets.event(TrackEvent.TYPE_SLICE_BEGIN, track, time_ns)
            _describe(event, frame.name, "sample", frame._asdict(), ("file", "line"))

    for track, its_samples in itertools.groupby(samples, track_of):
        shown: Stack = ()
        until_ns = 0
        for row, stack in its_samples:
            if not shown or row["start_ns"] > until_ns + _JITTER_NS:
                change(track, shown, (), until_ns)
                shown, until_ns = (), row["start_ns"]
            change(track, shown, stack, until_ns)
            shown, until_ns = stack, max(until_ns, row["end_ns"])
        change(track, shown, (), until_ns)


def _write_memory(packets: _Packets, rows: Iterable[Row]) -> None:
    counter = CounterDescriptor(unit=CounterDescriptor.UNIT_SIZE_BYTES)
    for row in rows:
        rank = packets.rank(row["generation"], row["rank"])
        track = packets.track(("memory", rank), "memory (resident)", rank, _MEMORY, counter)
        event = packets.event(TrackEvent.TYPE_COUNTER, track, row["time_ns"])
        event.counter_value = row["rss_bytes"]


def _write_pvars(packets: _Packets, rows: Iterable[Row]) -> None:
    """A counter for each element of each variable, in a group under its rank."""
    counter = CounterDescriptor()
    for row in rows:
        rank = packets.rank(row["generation"], row["rank"])
        group = packets.track(("pvars", rank), "pvars", rank, _PVARS)
        details = ", ".join(filter(None, [row["var_class"], row["object"]]))
        name = row["name"] + ("" if row["element"] is None else f"[{row['element']}]")
        name += f" ({details})" if details else ""
        track = packets.track((group, name), name, group, 0, counter)
        event = packets.event(TrackEvent.TYPE_COUNTER, track, row["time_ns"])
        event.double_counter_value = row["value"]
