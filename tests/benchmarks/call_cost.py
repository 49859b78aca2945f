"""What mpiscope, its tools and its peers add to a call, with the relay and the hub running.

PMPI_LIBRARIES may list more peers, as paths with colons between them.
"""

import contextlib
import importlib.util
import os
import subprocess
import tempfile
from collections import defaultdict
from itertools import chain
from pathlib import Path

from measuring import Worker, compile_library, print_heading, print_row, quick

import mpiscope
from mpiscope.collect.collector import Collector
from mpiscope.launch.mpi import find_mpi

ROUNDS, BURSTS, BURST, THREADS, QUARTERS = 24, 20, 2000, 4, 4
CASES = (
    *("send", "isend", "allreduce", "threads"),
    *("send, pending", "isend, pending", "send, communicators"),
)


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


class Contest:
    """Each contestant is a process of its own, and they take turns of some milliseconds."""

    def __init__(self, folder, stack):
        self.samples = defaultdict(lambda: [[] for _ in range(QUARTERS)])
        self.peers = preloaded_peers()
        self.has_viztracer = importlib.util.find_spec("viztracer") is not None
        if not self.has_viztracer:
            print("viztracer is left out: pip install viztracer")
        self.passing = str(compile_library("passing.c", folder, f"-I{mpiscope.get_include()}"))
        sending = compile_library("sending.c", folder)
        self.path = folder / "recording"
        self.path.mkdir()
        self.collector = Collector(self.path, {}, 1, 2**31)
        stack.callback(self.collector.close)
        self.collector.wait_until_ready()
        self.workers = {}
        for name in ("mpiscope", "bare", "other bare", *self.peers):
            worker = Worker("call_cost_rank.py", [sending], folder / name, self.peers.get(name))
            self.workers[name] = worker
            stack.callback(worker.close)
        for name, environment in self.peers.items():
            found = self.workers[name].ask("library_of_send")
            assert found in environment["LD_PRELOAD"].removesuffix(str(find_mpi().library)), (
                f"{name} does not intercept MPI_Send"
            )

    def play(self, number):
        def measure(label, case="send", who="mpiscope"):
            keep(label, self.workers[who].ask("measure", case, BURSTS))

        def keep(label, times):
            self.samples[label][number * QUARTERS // ROUNDS] += times

        ours = self.workers["mpiscope"]
        for name in ("bare", "other bare", *self.peers):
            measure(name, who=name)
        if self.has_viztracer:
            measure("before viztracer", "send in function", who="other bare")
            times, recorded = self.workers["other bare"].ask("viztracer", BURSTS)
            assert recorded == BURSTS * BURST, "viztracer did not record the calls"
            keep("viztracer", times)
        for case in CASES:
            measure(f"unwatched {case}", case)
        ours.ask("attach", self.collector.attach_settings() | {"MPISCOPE_GENERATION": number})
        for case in CASES:
            measure(case, case)
        for label, layers in self.stacks().items():
            ours.ask("layers", layers)
            measure(label)
        ours.ask("detach")
        measure("closed")
        # So that the next round's first contestants have the machine to themselves.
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
        sends = ROUNDS * BURSTS * BURST
        profile = mpiscope.open(self.path).profile().filter(function="MPI_Send")
        by_line = profile.select("code", "calls").group_by("code").sum()
        assert dict(by_line.rows()) == {
            "comm.Send(data, MPI.PROC_NULL)": (3 + len(self.stacks())) * sends,
            "compiled.send_burst(BURST)": THREADS * sends,
        }
        for name in self.peers:
            files = [path for path in self.workers[name].folder.rglob("*") if path.is_file()]
            if name == "EZTrace":
                trace = next(path for path in files if path.suffix == ".otf2")
                listing = subprocess.run(["otf2-print", trace], capture_output=True).stdout
                assert listing.count(b"\nMPI_SEND ") == sends, "EZTrace did not record the calls"
            elif not any(str(sends).encode() in path.read_bytes() for path in files):
                print(f"{name} intercepts MPI_Send, but its output lacks the count, {sends}.")

    def added(self, label, base, calls=1):
        """Nanoseconds a call, and their range over the quarters of the run."""
        ours, theirs = self.samples[label], self.samples[base]
        parts = [(quick(a) - quick(b)) / calls for a, b in zip(ours, theirs, strict=True)]
        whole = quick(list(chain(*ours))) - quick(list(chain(*theirs)))
        return whole / calls, f"{min(parts):.1f} to {max(parts):.1f}"


def report(contest):
    def row(measure, label, base, calls=1, limit=None, target=""):
        added, spread = contest.added(label, base, calls)
        target = "" if limit is None else f"{limit:.0f}{target}"
        print_row(
            measure, f"{added:.1f}", spread, target, None if limit is None else added <= limit
        )
        return added

    def watched(measure, case, **more):
        return row(measure, case, f"unwatched {case}", **more)

    bare = quick(list(chain(*contest.samples["bare"])))
    print_heading(f"Nanoseconds added to a call. An unwatched Send to PROC_NULL takes {bare:.0f}")
    peers = {name: row(f"Send, under {name}", name, "bare") for name in contest.peers}
    limits = [peers["EZTrace"] / 6] if "EZTrace" in peers else []
    if contest.has_viztracer:
        limits.append(row("Send, under viztracer", "viztracer", "before viztracer") / 2)
    limit = min(limits, default=None)
    twice = limit and 2 * limit
    send = watched("Send", "send", limit=limit)
    pair = watched("Isend and Wait, each", "isend", calls=2, limit=twice)
    watched("Allreduce, with mpi4py's queries", "allreduce", limit=twice)
    watched("Send, from 4 threads", "threads", limit=twice)
    watched("Send, 10,000 requests pending", "send, pending", limit=1.5 * send)
    watched("Isend and Wait, each, 10,000 pending", "isend, pending", calls=2, limit=1.5 * pair)
    watched("Send, over 1,000 communicators", "send, communicators", limit=1.5 * send)
    row("Send after closing, less a bare process's", "closed", "bare")
    row("  one bare process's, less another's", "other bare", "bare")
    row("A tool that wraps another function", "other function", "no layer")
    row("A C layer, the only one", "one C layer", "no layer")
    row("A C layer, one of eight", "eight C layers", "no layer", calls=8)
    row("A Python layer", "Python layer", "no layer")


def main():
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.ExitStack() as stack:
            contest = Contest(Path(folder), stack)
            for number in range(ROUNDS):
                contest.play(number)
        contest.check_recordings()
    report(contest)
