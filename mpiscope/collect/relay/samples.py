"""Turns what the sampler has found in one rank into rows of `stack_samples` and `thread_stacks`."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from mpiscope._log import survive
from mpiscope.collect.clock import Clock
from mpiscope.collect.numbering import Numbering
from mpiscope.collect.relay.batch_builder import BatchBuilder
from mpiscope.collect.relay.frame_namer import FrameNamer
from mpiscope.collect.relay.notes import NoteReader
from mpiscope.collect.relay.sampled_stacks import Skip, StackNames
from mpiscope.collect.relay.sampler import Message, SampledProcess
from mpiscope.probe import layout
from mpiscope.recording import Row

_STATES = [state.name.lower() for state in layout.State]
# Samples wait this long for the names of their native frames.
_LONGEST_HOLD_NS = 30_000_000_000
_REMEMBERED_STACKS = 5_000
# Once a node has this many paths, a new one has only the innermost line of the user's own code and
# the innermost frame.
_MOST_PATHS = 200_000


@dataclass
class _Stack:
    words: Sequence[int] | Skip
    # None until it has been named.
    path: int | Skip | None = None


class RankSamples:
    """`collect` must come before a reading of the rank's notes and `report` after it, so that the
    cells and regions that samples refer to are known."""

    def __init__(
        self,
        process: SampledProcess,
        pid: int,
        identity: Row,
        notes: NoteReader,
        numbering: Numbering,
        namer: FrameNamer,
    ) -> None:
        self._process, self._identity = process, identity
        self._notes, self._numbering = notes, numbering
        program = "?"
        with survive("finding a rank's program", OSError):
            program = os.readlink(f"/proc/{pid}/exe")
        self._names = StackNames(notes.python_frame, namer, program)
        self._stacks: dict[tuple[bytes, bool, bool, bool], _Stack] = {}
        # In the order in which they came. The end of a thread has no stack.
        self.held: deque[tuple[Message, _Stack | None]] = deque()
        self._thread_names: dict[int, str] = {}
        self._threads: dict[int, Row] = {}
        self._lost = self._reported_ns = 0
        # The rank's rows of `thread_stacks`.
        self.latest: list[Row] = []

    def collect(self) -> None:
        for message in self._process.take():
            match message.kind:
                case layout.Message.SAMPLE:
                    self.held.append((message, self._stack_of(message)))
                case layout.Message.CODE:
                    file, _, function = message.data.decode("utf-32-le", "replace").partition("\0")
                    self._names.codes[message.id] = file, function
                case layout.Message.BINARY:
                    self._names.binaries[message.id] = message.data.decode(errors="replace")
                case layout.Message.THREAD:
                    self._thread_names[message.tid] = message.data.decode(errors="replace")
                    if message.data.startswith(b"ZMQbg/"):
                        self._process.ignore(message.tid)
                case layout.Message.THREAD_END:
                    self.held.append((message, None))
        self._names.ask()

    def _stack_of(self, sample: Message) -> _Stack:
        runs = sample.state == layout.State.RUNNING
        key = sample.data, bool(sample.main), sample.function >= 0, runs
        if (stack := self._stacks.get(key)) is None:
            if len(self._stacks) >= _REMEMBERED_STACKS:
                self._stacks.clear()
            words = self._names.select(memoryview(sample.data).cast("Q")[::-1], *key[1:])
            stack = self._stacks[key] = _Stack(words)
            if not isinstance(words, Skip):
                self._names.want(words)
        if stack.words is Skip.THREAD:
            self._process.ignore(sample.tid)
        return stack

    def _path_of(self, stack: _Stack, out: BatchBuilder, at_once: bool) -> int | Skip | None:
        if isinstance(stack.words, Skip):
            return stack.words
        if not ((is_named := self._names.is_named(stack.words)) or at_once):
            return None
        if isinstance(frames := self._names.frames(stack.words), Skip):
            return frames
        if self._numbering.path_count >= _MOST_PATHS:
            own = [frame for frame in frames if frame.library is None]
            frames = list(dict.fromkeys(own[-1:] + frames[-1:]))
        path = self._numbering.path(out.batch, frames)
        stack.path = path if is_named else None
        return path

    def report(self, out: BatchBuilder, clock: Clock, ended: bool, last: bool) -> None:
        """Reports the samples whose frames have their names, and in the `last` round all."""
        rows, offset_ns, now_ns = [], clock.monotonic_offset_ns(), out.batch.now_ns
        while self.held:
            message, stack = self.held[0]
            start_ns = message.start_ns + offset_ns
            path = Skip.SAMPLE if stack is None else stack.path
            if stack is not None and path is None:
                path = self._path_of(stack, out, last or start_ns < now_ns - _LONGEST_HOLD_NS)
            if path is None:
                break
            self.held.popleft()
            if isinstance(path, Skip):
                self._threads.pop(message.tid, None)
            else:
                rows.append(self._add_sample(message, path, start_ns))
        if rows:
            out.append("stack_samples", rows)
        if lost := self._process.lost - self._lost:
            drop = {"stage": "transport", "name": "samples", "count": lost}
            span = {"start_ns": self._reported_ns, "end_ns": now_ns}
            out.append("drops", [self._identity | drop | span])
        self._lost, self._reported_ns = self._process.lost, now_ns
        if (latest := [] if ended else self._thread_rows()) != self.latest:
            self.latest = latest
            out.changed.add("thread_stacks")

    def abandon(self, out: BatchBuilder) -> None:
        self._process.close()
        self._process.take()
        self.held.clear()
        self._threads, self.latest = {}, []
        out.changed.add("thread_stacks")

    def _add_sample(self, sample: Message, path: int, start_ns: int) -> Row:
        function = sample.function if 0 <= sample.function < layout.TRAFFIC else None
        row = self._identity | {"tid": sample.tid, "main": bool(sample.main), "path": path}
        row |= {"function": function, "state": _STATES[sample.state]}
        before = self._threads.get(sample.tid)
        stays = before is not None and (before["path"], before["function"]) == (path, function)
        since_ns = before["since_ns"] if before and stays else start_ns
        self._threads[sample.tid] = row | {"since_ns": since_ns}
        return row | {
            "context": self._notes.contexts.one(sample.context),
            "start_ns": start_ns,
            "end_ns": start_ns + sample.time_ns,
            "samples": sample.samples,
            "time_ns": sample.time_ns,
        }

    def _thread_rows(self) -> list[Row]:
        # The agent knows the names that Python has given.
        agents = {row.get("tid"): row.get("name") for row in self._notes.latest.get("samples", ())}
        return [
            row | {"name": agents.get(tid) or self._thread_names.get(tid)}
            for tid, row in sorted(self._threads.items())
        ]
