"""Samples, memory and pvars in a Perfetto trace, read back with Perfetto's own schema."""

from collections import defaultdict

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

pytestmark = [pytest.mark.any_mpi, pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")]

MS = 10**6


def read(path):
    """By the names that lead to each track: its counter's values, or its slices and their depth."""
    packets = Trace.FromString(path.read_bytes()).packet
    tracks = {p.track_descriptor.uuid: p.track_descriptor for p in packets}

    def names(uuid):
        return (*names(tracks[uuid].parent_uuid), tracks[uuid].name) if uuid else ()

    items, stacks = defaultdict(list), defaultdict(list)
    for packet in sorted(packets, key=lambda packet: packet.timestamp):
        event, time_ns = packet.track_event, packet.timestamp
        track, stack = names(event.track_uuid)[1:], stacks[event.track_uuid]
        if event.type == TrackEvent.TYPE_COUNTER:
            assert tracks[event.track_uuid].HasField("counter")
            items[track].append((time_ns, event.counter_value or event.double_counter_value))
        elif event.type == TrackEvent.TYPE_SLICE_BEGIN:
            stack.append([len(stack), event.name, time_ns])
            items[track].append(stack[-1])
        elif event.type == TrackEvent.TYPE_SLICE_END:
            stack.pop().append(time_ns)
    return items


def test_a_run_has_its_memory_and_its_samples(export, every_operation):
    tracks = read(export(every_operation, "perfetto")[0])
    for rank in range(3):
        memory = every_operation.memory(ranks=rank)["time_ns", "rss_bytes"].rows()
        assert tracks[f"rank {rank}", "memory (resident)"] == memory != []
        frames = tracks[f"rank {rank}", "samples of thread 0"]
        assert 1 in {depth for depth, name, _, _ in frames if name.startswith("rest (every_op")}


def test_an_old_run_has_its_pvars_and_lacks_no_series(export, format_1):
    path, gaps = export(format_1, "perfetto")
    pvars = format_1.pvars().filter(rank=1, name="barrier_total").sort("time_ns")
    counter = read(path)["rank 1", "pvars", "barrier_total (counter)"]
    assert counter == pvars["time_ns", "value"].rows() != []
    assert not [gap for gap in gaps if "sample" in gap]


def test_samples_in_a_row_share_frames_and_sums_are_left_out(export, recording_of):
    def sample(path, start_ms, end_ms, time_ms=None):
        times = {"start_ns": start_ms * MS, "end_ns": end_ms * MS}
        times["time_ns"] = (time_ms or end_ms - start_ms) * MS
        return {"tid": 7, "main": True, "path": path, "samples": 2, **times}

    recording = recording_of(
        paths=[
            {"path": path, "parent": parent, "function": name, "file": "a.py", "line": path}
            for path, parent, name in [(1, 0, "main"), (2, 1, "f"), (3, 1, "g")]
        ],
        stack_samples=[sample(2, 0, 9, 4), sample(2, 10, 20), sample(3, 20, 30), sample(1, 50, 60)],
        pvars=[{"name": "v", "element": each, "time_ns": 5, "value": 0.5} for each in (0, 1)],
    )
    path, gaps = export(recording, "perfetto")
    tracks = read(path)
    assert tracks["rank 0", "samples of tid 7"] == [
        [0, "main (a.py, line 1)", 10 * MS, 30 * MS],
        [1, "f (a.py, line 2)", 10 * MS, 20 * MS],
        [1, "g (a.py, line 3)", 20 * MS, 30 * MS],
        [0, "main (a.py, line 1)", 50 * MS, 60 * MS],
    ]
    assert tracks["rank 0", "pvars", "v[0]"] == tracks["rank 0", "pvars", "v[1]"] == [(5, 0.5)]
    [gap] = gaps
    assert "lacks 2 samples from the first 9 ms" in gap
