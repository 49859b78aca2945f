"""Reads how a rank has ended, and names the frames that it left."""

import itertools
from dataclasses import dataclass
from typing import Any

from mpiscope.collect import sources
from mpiscope.collect.clock import Clock
from mpiscope.collect.naming.libraries import library_of
from mpiscope.collect.numbering import Numbering
from mpiscope.collect.relay.batch_builder import BatchBuilder
from mpiscope.collect.relay.listener import RankProcess
from mpiscope.collect.relay.rank_state import StateTracker
from mpiscope.collect.relay.sampled_stacks import shorten
from mpiscope.probe.layout import Phase
from mpiscope.protocol.batch import Frame
from mpiscope.recording import Row
from mpiscope.recording.codes import Cause

# A process that outlives its signal by this much has recovered. A large core takes a while to dump.
_LONGEST_DEATH_NS = 120 * 10**9
_CAUSES = {int(each): each.name.lower() for each in Cause}


@dataclass(frozen=True)
class EndingReader:
    process: RankProcess
    tracker: StateTracker
    clock: Clock
    numbering: Numbering

    def report(self, out: BatchBuilder, areas: list[Any]) -> None:
        """`areas` are the headers of the rank's threads."""
        segment, tracker = self.process.segment, self.tracker
        ending, phase = segment.ending(), segment.header["phase"]
        cause, time_ns = int(ending["cause"]), self.clock.time_ns(int(ending["ticks"]))
        went_on = ending["progress"] != sum(int(area["progress"]) for area in areas)
        if cause == Cause.SIGNAL and (went_on or tracker.seen_ns - time_ns > _LONGEST_DEATH_NS):
            cause = Cause.UNKNOWN
        is_killed = cause == Cause.UNKNOWN and self.process.memory.recent_oom_kill()
        is_orderly = cause in (Cause.UNKNOWN, Cause.EXIT) and not is_killed
        if phase == Phase.DETACHED or (phase == Phase.FINALIZED and is_orderly):
            return
        row = tracker.identity | {
            "cause": _CAUSES.get(cause, "unknown"),
            "mpi_up": bool(phase == Phase.UP),
            "engine": tracker.notes.is_engine,
            "expected": tracker.end_expected,
        }
        if cause == Cause.UNKNOWN:
            row |= self._unexplained(areas)
        else:
            row |= self._call(int(ending["key"]), ending["arguments"])
            row |= {"time_ns": time_ns, "code": int(ending["code"])}
            row["address"] = None if ending["address"] == -1 else int(ending["address"])
            row["path"] = self.numbering.path(out.batch, self._frames(ending))
        out.append("endings", [row])

    def _call(self, key: int, arguments: Any) -> Row:
        notes = self.tracker.notes
        return notes.call(key) | {"arguments": notes.arguments.describe(arguments)}

    def _unexplained(self, areas: list[Any]) -> Row:
        # Not the round's time: a rank that crashed since then may be why this one was killed.
        ticks, now_ns = self.process.hung_up_ticks, self.clock.now_ns()
        gone_ns = now_ns if ticks is None else self.clock.time_ns(ticks)
        # A program may close our connection and run on.
        row: Row = {"time_ns": gone_ns if gone_ns >= self.tracker.seen_ns else now_ns}
        row["oom_kill"] = self.process.memory.recent_oom_kill()
        for arguments in (area["arguments"] for area in areas if area["arguments"]["key"]):
            return row | self._call(int(arguments["key"]), arguments)
        return row

    def _frames(self, ending: Any) -> list[Frame]:
        """Outermost first, as in a call's path."""
        texts = ending["frames"][: ending["frame_bytes"]].tobytes().decode(errors="replace")
        fields = texts.split("\0")
        found = list(zip(fields[::3], fields[1::3], map(int, fields[2::3]), strict=False))
        frames: list[Frame] = []
        for file, function, line in reversed(found):
            if function:
                caller = frames[-1] if frames else None
                frames.append(self.tracker.notes.python_frame(file, line, function, caller))
        native = [(file, at) for file, function, at in found if not function]
        native = [each for each in native if library_of(each[0]) != "mpiscope"]
        if frames:
            inner = itertools.takewhile(lambda each: library_of(each[0]) != "python", native)
            native = list(inner) or native[:1]
        for binary, offset in reversed(native):
            frames += sources.native_frames(binary, [offset])[0]
        # What only starts the user's code is no part of its path.
        names = [frame.function for frame in frames]
        own = (at for at, frame in enumerate(frames) if frame.library is None)
        return shorten(frames[names.index("main") if "main" in names[:6] else next(own, 0) :])
