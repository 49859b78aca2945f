"""What mpiscope, its tools and its peers add to a call, with the relay and the hub running.

PMPI_LIBRARIES may list more peers, as paths with colons between them.
"""

import contextlib
import importlib.util
import itertools
import os
import platform
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from measuring import Worker, compile_library, print_heading, print_row, processor, quick

import mpiscope
from mpiscope.collect.client.collector import Collector
from mpiscope.launch.mpi.library import find_mpi

ROUNDS, TURNS, BURSTS, BURST, THREADS = 16, 12, 3, 2000, 4
CASES = (
    *("send", "isend", "allreduce"),
    *("send, deep", "send from C", "send from C, deep", "send, callers"),
    *("send, pending", "isend, pending", "send, communicators"),
)
# The peers make these too. The instructions are counted of all but the last, in 40 turns each.
SHARED_CASES, STEPPED_TURNS = ("send", "isend", "allreduce", "send, communicators"), 40
# Fewer, since checking a peer's trace takes longer than making it.
PEER_TURNS = 6


def eztrace_environment(mpi):
    found = list(Path("/usr/lib").glob(f"*/libeztrace-{mpi.abi}.so"))
    if not found:
        return None
    return {
        "EZTRACE_TRACE": mpi.abi,
        "LD_PRELOAD": f"{found[0].with_name('libeztrace-lib.so')}:{found[0]}",
        "LD_LIBRARY_PATH": mpi.library.parent,
    }


def preloaded_peers():
    mpi = find_mpi()
    peers = {}
    if environment := eztrace_environment(mpi):
        peers["EZTrace"] = environment
    else:
        print("EZTrace is left out. On Debian: apt-get install eztrace otf2-tools")
    for path in filter(None, os.environ.get("PMPI_LIBRARIES", "").split(":")):
        peers[Path(path).name] = {"LD_PRELOAD": f"{Path(path).resolve(strict=True)}:{mpi.library}"}
    return peers


class Comparison:
    """Each variant is a process that takes turns of a millisecond with an unwatched one, since
    a shared machine's speed can double or halve within seconds. Two processes swap our probe each
    round, which cancels what else differs between them."""

    def __init__(self, folder, stack):
        # By label: each round's median ratio, and all the unwatched times.
        self.ratios, self.unwatched = defaultdict(list), defaultdict(list)
        # By worker and case.
        self.instructions = {}
        self.peers = preloaded_peers()
        self.has_viztracer = importlib.util.find_spec("viztracer") is not None
        if not self.has_viztracer:
            print("viztracer is left out: pip install viztracer")
        self.passing = str(compile_library("passing.c", folder, f"-I{mpiscope.get_include()}"))
        sending = compile_library("sending.c", folder)
        is_x86 = platform.machine() == "x86_64"
        self.stepping = str(compile_library("stepping.c", folder)) if is_x86 else None
        self.path = folder / "recording"
        self.path.mkdir()
        self.collector = Collector(self.path, {}, 1, 2**31)
        stack.callback(self.collector.close)
        self.collector.wait_until_ready()
        self.workers = {}
        for name in ("one", "other", "bare", "other bare", *self.peers):
            worker = Worker("call_cost_rank.py", [sending], folder / name, self.peers.get(name))
            self.workers[name] = worker
            stack.callback(worker.close)
        for name, environment in self.peers.items():
            found = self.workers[name].ask("library_of_send")
            assert found in environment["LD_PRELOAD"].removesuffix(str(find_mpi().library)), (
                f"{name} does not intercept MPI_Send"
            )

    def compare(self, label, watched, unwatched, case="send", turns=TURNS):
        def turn(name):
            return min(self.workers[name].ask("measure", case, BURSTS))

        for name in (watched, unwatched):
            self.workers[name].ask("prepare", case)
        self.keep(label, [(turn(watched), turn(unwatched)) for _ in range(turns)])

    def keep(self, label, pairs):
        self.ratios[label].append(statistics.median(ours / theirs for ours, theirs in pairs))
        self.unwatched[label] += [theirs for _, theirs in pairs]

    def attach(self, number):
        watched, unwatched = ("one", "other") if number % 2 else ("other", "one")
        settings = self.collector.attach_settings() | {"MPISCOPE_GENERATION": number}
        self.workers[watched].ask("attach", settings)
        return watched, unwatched

    def run_threaded_round(self, number):
        """After all the others, since a process takes locks for good once it has had threads."""
        watched, unwatched = self.attach(ROUNDS + number)
        self.compare("threads", watched, unwatched, "threads")
        self.workers[watched].ask("detach")
        self.collector.sync()

    def run_round(self, number):
        self.compare("other bare", "other bare", "bare")
        for name, case in itertools.product(self.peers, SHARED_CASES):
            self.compare((name, case), name, "bare", case, PEER_TURNS)
        if self.has_viztracer:
            turns = [self.workers["other bare"].ask("viztracer", BURSTS) for _ in range(TURNS // 3)]
            assert {turn[2] for turn in turns} == {BURSTS * BURST}, "viztracer missed calls"
            self.keep("viztracer", [turn[:2] for turn in turns])
        watched, unwatched = self.attach(number)
        ours = self.workers[watched]
        for case in reversed(CASES):
            self.compare(case, watched, unwatched, case)
        if number == 0 and self.stepping:
            for name, case in itertools.product((watched, "bare", *self.peers), SHARED_CASES[:-1]):
                count = self.workers[name].ask("instructions", self.stepping, case)
                self.instructions["mpiscope" if name == watched else name, case] = count
        for label, layers in self.stacks().items():
            ours.ask("layers", layers)
            self.compare(label, watched, unwatched)
        ours.ask("detach")
        self.compare("closed", watched, "bare")
        self.collector.sync()

    def stacks(self):
        return {
            "other function": [f"{self.passing}:elsewhere=1"],
            "one C layer": [self.passing],
            "eight C layers": [self.passing] * 8,
            "Python layer": ["python"],
            "no layer": [],
        }

    def check_recordings(self):
        """A figure counts only if the calls were really recorded, and ours on their line."""
        sends, stepped = ROUNDS * TURNS * BURSTS * BURST, STEPPED_TURNS * bool(self.stepping)
        profile = mpiscope.open(self.path).profile().filter(function="MPI_Send")
        by_line = profile.select("code", "calls").group_by("code").sum()
        assert dict(by_line.rows()) == {
            "comm.Send(data, MPI.PROC_NULL)": (5 + len(self.stacks())) * sends + stepped,
            "compiled.send_burst(BURST, depth)": (THREADS + 2) * sends,
        }
        sends = 2 * ROUNDS * PEER_TURNS * BURSTS * BURST + stepped
        for name in self.peers:
            files = [path for path in self.workers[name].folder.rglob("*") if path.is_file()]
            if name == "EZTrace":
                trace = next(path for path in files if path.suffix == ".otf2")
                count = ["sh", "-c", "otf2-print \"$0\" | grep -c '^MPI_SEND '", trace]
                assert int(subprocess.check_output(count)) == sends, "EZTrace missed calls"
            elif not any(str(sends).encode() in path.read_bytes() for path in files):
                print(f"{name} intercepts MPI_Send, but its output lacks the count, {sends}.")

    def added(self, label):
        """Nanoseconds, for each two rounds, at the machine's quick speed."""
        ratios, base = self.ratios[label], quick(self.unwatched[label])
        return np.sqrt(np.multiply(ratios[::2], ratios[1::2])) * base - base


def report(comparison):
    def row(measure, label, calls=1, limit=None, less=None):
        added = (comparison.added(label) - (comparison.added(less) if less else 0)) / calls
        figure, spread = np.median(added), f"{added.min():.1f} to {added.max():.1f}"
        verdict = () if limit is None else (f"{limit:.0f}", figure <= limit)
        print_row(measure, f"{figure:.1f}", spread, *verdict)
        return figure

    bare = quick(comparison.unwatched["send"])
    print_heading(
        f"Nanoseconds added on an {processor()}. A bare Send to PROC_NULL takes {bare:.0f}"
    )
    peers = {
        (name, case): row(
            f"{case.capitalize()}, under {name}", (name, case), 2 if case == "isend" else 1
        )
        for name, case in itertools.product(comparison.peers, SHARED_CASES)
    }
    if comparison.has_viztracer:
        row("Send, under viztracer", "viztracer")

    def part_of_eztrace(case, parts):
        return peers["EZTrace", case] / parts if ("EZTrace", case) in peers else None

    send = row("Send", "send", limit=part_of_eztrace("send", 8))
    row("Send, from 20 frames deeper", "send, deep", limit=part_of_eztrace("send", 5))
    row("Send, in a helper of 8 callers at random", "send, callers")
    row("Send, from C", "send from C", limit=part_of_eztrace("send", 8))
    row("Send, from C, 20 frames deeper", "send from C, deep", limit=part_of_eztrace("send", 5))
    each = row("Isend and Wait, each", "isend", calls=2, limit=part_of_eztrace("isend", 6))
    row("Allreduce, with mpi4py's query", "allreduce", limit=part_of_eztrace("allreduce", 6))
    row("Send, from 4 threads", "threads", limit=part_of_eztrace("send", 3))
    row("Send, 10,000 requests pending", "send, pending", limit=1.5 * send)
    row("Isend and Wait, each, 10,000 pending", "isend, pending", calls=2, limit=1.5 * each)
    limit = part_of_eztrace("send, communicators", 8)
    row("Send, over 1,000 communicators", "send, communicators", limit=limit)
    row("Send after closing, against a bare process", "closed")
    row("  one bare process against another", "other bare")
    row("A tool that wraps another function", "other function", less="no layer")
    row("A C layer, the only one", "one C layer", less="no layer")
    row("A C layer, one of eight", "eight C layers", calls=8, less="no layer")
    row("A Python layer", "Python layer", less="no layer")
    if counts := comparison.instructions:
        print_heading("Instructions added to a turn of the loop")
    for (name, case), count in counts.items():
        if name != "bare":
            bare = counts["bare", case]
            print_row(f"{case.capitalize()}, of {bare:,.0f}, by {name}", f"{count - bare:,.0f}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.ExitStack() as stack:
            comparison = Comparison(Path(folder), stack)
            for number in range(ROUNDS):
                comparison.run_round(number)
            for number in range(ROUNDS):
                comparison.run_threaded_round(number)
        comparison.check_recordings()
    report(comparison)
