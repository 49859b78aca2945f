"""Which frames and threads of a sample are kept, and how samples wait for their names."""

import struct
from types import SimpleNamespace

import pytest

from mpiscope.collect.numbering import Numbering, Translation
from mpiscope.collect.relay import samples
from mpiscope.collect.relay.batch_builder import BatchBuilder
from mpiscope.collect.relay.sampled_stacks import MOST_FRAMES, shorten
from mpiscope.collect.relay.sampler import Message
from mpiscope.collect.sources import PythonSources
from mpiscope.probe import layout
from mpiscope.protocol.batch import Frame

PERIOD_NS = 10_000_000
LIBRARY, PACKAGES = "/usr/lib/python3.11/", "/env/site-packages/"
THREAD = [f"{LIBRARY}threading.py:{name}" for name in ("_bootstrap", "_bootstrap_inner", "run")]
CELL = [f"{PACKAGES}mpiscope/rank/cells.py:_execute", f"{PACKAGES}IPython/core/shell.py:run_code"]


class Rank:
    """Stands in for the sampler and the namer. A frame is FILE:FUNCTION, or BINARY+FUNCTION."""

    lost = 0

    def __init__(self):
        self.messages, self.ignored, self.questions, self._words = [], [], [], {}
        self._functions, self._now_ns, self._paths = {}, 0, []
        contexts = Translation(-1)
        notes = SimpleNamespace(python_frame=PythonSources(0).frame, contexts=contexts, latest={})
        self.samples = samples.RankSamples(self, 0, {"rank": 0}, notes, Numbering(), self)
        self.ignore = self.ignored.append

    def take(self):
        messages, self.messages = self.messages, []
        return messages

    def ask(self, binary, offsets, names):
        self.questions.append((binary, offsets, names))

    def answer(self):
        for binary, offsets, names in self.questions:
            for word in offsets:
                names[word] = (Frame(self._functions[word], binary, None, None, "native", True),)

    def _send(self, kind, data, **fields):
        self.messages.append(Message(kind, *[0] * 10, data)._replace(**fields))

    def _word(self, frame):
        number = self._words.setdefault(frame, len(self._words) + 1)
        if "+" in frame:
            binary, self._functions[number << layout.OFFSET_BITS] = frame.split("+")
            self._send(layout.Message.BINARY, binary.encode(), id=number)
            return number << layout.OFFSET_BITS
        number |= layout.FRAME_PYTHON >> layout.LINE_BITS
        self._send(layout.Message.CODE, frame.replace(":", "\0").encode("utf-32-le"), id=number)
        return number << layout.LINE_BITS | 1

    def sample(self, *frames, main=True, function=-1, state=layout.State.RUNNING):
        data = struct.pack(f"{len(frames)}Q", *map(self._word, reversed(frames)))
        span = {"start_ns": self._now_ns, "time_ns": PERIOD_NS, "samples": 1}
        place = {"main": main, "tid": 1 if main else 2, "function": function, "state": state}
        self._send(layout.Message.SAMPLE, data, **span, **place)
        self._now_ns += PERIOD_NS

    def round(self, answered=True, last=False):
        """The functions of each sample that is reported."""
        self.samples.collect()
        if answered:
            self.answer()
        self.out = out = BatchBuilder(self._now_ns, full=True)
        self.samples.report(out, SimpleNamespace(monotonic_offset_ns=lambda: 0), False, last)
        self._paths += out.batch.paths
        rows = out.finish().appended.get("stack_samples")
        return [self._functions_of(path) for path in (rows.lists["path"] if rows else ())]

    def _functions_of(self, path):
        if not path:
            return []
        definition = self._paths[path - 1]
        frame = definition.frame
        return [*self._functions_of(definition.parent), frame.function or frame.library]


@pytest.mark.parametrize(
    ("frames", "kept"),
    [
        (["<frozen runpy>:run", "app.py:main", f"{PACKAGES}numpy/a.py:sum"], ["main", "sum"]),
        ([*CELL, "/tmp/12.py:cell", "libc.so.6+read", "libc.so.6+inner"], ["cell", "read"]),
        ([*CELL, f"{PACKAGES}numpy/a.py:applied"], ["applied"]),
        (CELL, None),
        ([f"{PACKAGES}ipyparallel/engine/app.py:start", "libzmq.so+poll"], None),
        (
            ["app.py:main", f"{PACKAGES}mpiscope/rank/a.py:ours", f"{LIBRARY}b.py:c"],
            ["main", "mpiscope"],
        ),
        (["app+_start", "libc.so.6+start", "libc.so.6+call", "app+main", "[vdso]+time"], ["main"]),
        ([], []),
    ],
)
def test_what_is_kept_of_the_main_thread(frames, kept):
    rank = Rank()
    rank.sample(*frames)
    assert (rank.round(), rank.ignored) == ([] if kept is None else [kept], [])


@pytest.mark.parametrize(
    ("frames", "state", "kept", "ignored"),
    [
        ([*THREAD, f"{PACKAGES}ipykernel/iostream.py:loop"], "SLEEPING", [], [2]),
        ([*THREAD, "app.py:a", f"{PACKAGES}ipykernel/iostream.py:b"], "IO", [["a", "b"]], []),
        (["libc.so.6+clone", "libpmix.so.2+progress", "libc.so.6+poll"], "RUNNING", [], [2]),
        (["libc.so.6+clone", "libgomp.so.1+wait"], "SLEEPING", [], []),
        (["libc.so.6+clone", "libopenblas.so+dgemm"], "RUNNING", [["dgemm"]], []),
    ],
)
def test_which_other_threads_are_kept(frames, state, kept, ignored):
    rank = Rank()
    rank.sample(*frames, main=False, state=layout.State[state])
    assert (rank.round(), rank.ignored) == (kept, ignored)


def test_a_sample_in_mpi_ends_at_the_caller_of_the_bindings():
    rank = Rank()
    rank.sample("app+main", "app+exchange", "libmpi_mpifh.so.40+ompi_send_f", function=3)
    assert rank.round() == [["main", "exchange"]]


def test_samples_wait_in_order_for_their_names_until_the_last_round():
    rank = Rank()
    for frames in (["app.py:a"], ["app.py:b", "libfft.so+fft"], ["app.py:c"]):
        rank.sample(*frames)
    assert rank.round(answered=False) == [["a"]]
    assert rank.round() == [["b", "fft"], ["c"]]
    rank.sample("app.py:d", "libslow.so+solve")
    assert rank.round(answered=False, last=True) == [["d", "libslow"]]


def test_a_thread_that_stays_where_it_is_changes_no_table():
    rank = Rank()
    changes = []
    for function in "abba":
        rank.sample(f"app.py:{function}")
        rank.round()
        changes.append((bool(rank.out.changed), rank.samples.latest[0]["since_ns"] // PERIOD_NS))
    assert changes == [(True, 0), (True, 1), (False, 1), (True, 3)]


def test_lost_samples_are_counted_once():
    rank = Rank()
    rank.lost = 7
    rank.round()
    drops = rank.out.batch.appended["drops"].lists
    assert (drops["name"], drops["count"]) == (["samples"], [7])
    rank.round()
    assert "drops" not in rank.out.batch.appended


def test_past_the_limit_on_paths_the_own_line_is_still_kept(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_PATHS", 0)
    rank = Rank()
    rank.sample("app.py:a", "app.py:b", f"{PACKAGES}x/y.py:c", f"{PACKAGES}x/y.py:d")
    assert rank.round() == [["b", "d"]]


def test_recursion_is_folded():
    def folded(functions):
        frames = [Frame(function, "app.py", line) for line, function in enumerate(functions)]
        return [(frame.function, frame.line) for frame in shorten(frames)]

    assert folded("mfffg") == [("m", 0), ("f", 3), ("g", 4)]
    assert len(folded("mwfwg")) == 5
    last = 2 * MOST_FRAMES
    assert folded("m" + "ab" * MOST_FRAMES) == [("m", 0), ("a", last - 1), ("b", last)]
