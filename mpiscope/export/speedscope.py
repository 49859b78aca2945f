"""The time of each call path, in speedscope's own format: a profile for the job and each rank."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpiscope._wording import count_text
from mpiscope.export.new_file import new_file
from mpiscope.export.stacks import Stack, StackFrame
from mpiscope.export.trace import Trace, rank_name

HOW_TO_OPEN = "Open it at https://www.speedscope.app, and choose Left Heavy."

# speedscope knows its format by this, whatever the file is called.
_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def write(trace: Trace, path: Path) -> str:
    with new_file(path) as file:
        times = _times(trace)
        remark = "sampled outside MPI; incomplete" if trace.gaps() else "sampled outside MPI"
        frames: dict[StackFrame, int] = {}
        profiles = [
            _profile(f"{name} ({remark})", "nanoseconds", weights, frames)
            for name, weights in times.items()
        ]
        if gaps := trace.gaps():
            sentences: dict[Stack, int] = {(StackFrame(gap),): 1 for gap in gaps}
            profiles.append(_profile("Incomplete", "none", sentences, frames))
        document = {
            "$schema": _SCHEMA,
            "exporter": "mpiscope",
            "name": trace.name,
            "shared": {"frames": [_frame(frame) for frame in frames]},
            "profiles": profiles,
        }
        file.write(json.dumps(document, separators=(",", ":")).encode())
    return count_text(len(times), "profile")


def _times(trace: Trace) -> dict[str, Counter[Stack]]:
    """By the name of the profile. Other threads are kept apart, since they run at the same time."""
    job: Counter[Stack] = Counter()
    ranks: dict[tuple[int, int, bool], Counter[Stack]] = defaultdict(Counter)
    for row, stack in trace.call_paths():
        ranks[row["generation"], row["rank"], not row["main"]][stack] += row["time_ns"]
        if row["main"]:
            job[stack] += row["time_ns"]
    return {"sum of all ranks": job} | {
        rank_name(generation, rank) + (", other threads" if others else ""): weights
        for (generation, rank, others), weights in sorted(ranks.items())
    }


def _profile(
    name: str, unit: str, weights: Mapping[Stack, int], frames: dict[StackFrame, int]
) -> dict[str, Any]:
    """Numbers the `frames` that are new. The stacks are sorted, so that equal beginnings merge."""
    stacks = sorted(weights, key=lambda stack: [frame.name for frame in stack])
    return {
        "type": "sampled",
        "name": name,
        "unit": unit,
        "startValue": 0,
        "endValue": sum(weights.values()),
        "samples": [[frames.setdefault(frame, len(frames)) for frame in each] for each in stacks],
        "weights": [weights[stack] for stack in stacks],
    }


def _frame(frame: StackFrame) -> dict[str, Any]:
    return {key: value for key, value in frame._asdict().items() if value is not None}
