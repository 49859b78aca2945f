"""What the benchmarks share: a rank that takes requests, a robust figure, and the table's rows."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from mpiscope import _processes
from mpiscope.launch.mpi.launcher import find_launcher
from mpiscope.launch.mpi.library import find_mpiexec

HERE = Path(__file__).parent
_WATCHERS = {
    "mpiscope.collect.relay.main": "relay",
    "mpiscope.collect.hub.main": "hub",
    "mpiscope.dashboard.server.main": "dashboard",
}


class Worker:
    """One rank that reads requests as lines of JSON, and rests in between."""

    def __init__(self, script, arguments, folder, environment=None, runner=()):
        launcher = find_launcher(1)
        settings = [f"{name}={value}" for name, value in (environment or {}).items()]
        rank = ["env", *settings, sys.executable, *runner, str(HERE / script), *map(str, arguments)]
        folder.mkdir()
        self.folder = folder
        with open(folder / "stderr", "wb") as errors:
            self._process = subprocess.Popen(
                launcher.command_for(rank),
                env=os.environ
                | launcher.environment
                | {"PRTE_MCA_hwloc_default_binding_policy": "none"},
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        # Launchers that start at the same moment can get in each other's way.
        self.pid = self.ask("pid")

    def ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        sys.exit(f"A rank ended early. It said:\n{(self.folder / 'stderr').read_text()[-2000:]}")

    def close(self):
        try:
            (self.folder / "stdout").write_text(self._process.communicate("\n", timeout=60)[0])
        finally:
            self._process.terminate()


def serve(requests):
    """A worker's side. An empty line ends it."""
    requests = requests | {"pid": os.getpid}
    while line := sys.stdin.readline().strip():
        request, *arguments = json.loads(line)
        print("answer", json.dumps(requests[request](*arguments)), flush=True)


def compile_library(source, folder, *flags):
    mpiexec = find_mpiexec(find_launcher(1).mpi)
    mpicc = mpiexec.with_name(mpiexec.name.replace("mpiexec", "mpicc"))
    library = folder / Path(source).with_suffix(".so")
    command = [mpicc, "-O2", "-shared", "-fPIC", *flags, HERE / source, "-o", library]
    subprocess.run(command, check=True)
    return library


def processor():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def quick(times):
    """The 5th percentile. Anything that shares a core's hardware, such as the relay or another
    virtual machine, can halve its speed for a while, and only ever adds time."""
    return statistics.quantiles(times, n=20)[0]


def cpu_s(pid):
    return _processes.cpu_ns(pid) / 1e9


def watchers():
    """By its id, the name of each process of ours that has started since this one."""
    since = psutil.Process().create_time()
    ours = {
        each.pid: name
        for each in psutil.process_iter(["cmdline", "create_time"])
        for module, name in _WATCHERS.items()
        if each.info["create_time"] >= since
        and module in (command := each.info["cmdline"] or [])
        and command[0] == sys.executable
    }
    assert {"relay", "hub"} <= set(ours.values())
    return ours


def cpu_shares(seconds, wait=time.sleep):
    """Percent of a core, in each quarter of the time, for each of the processes that watch."""
    ours = watchers()

    def used():
        return {pid: cpu_s(pid) for pid in ours}

    shares = {name: [0.0] * 4 for name in ours.values()}
    for quarter in range(4):
        start, before = time.monotonic(), used()
        wait(seconds / 4)
        for pid, after in used().items():
            shares[ours[pid]][quarter] += 100 * (after - before[pid]) / (time.monotonic() - start)
    return shares


def print_row(measure, figure, spread="", target="", met=None):
    verdict = {None: "", True: "met", False: "MISSED"}[met]
    print(f"  {measure:46} {figure:>12} {spread:>16}  {target:22} {verdict}".rstrip(), flush=True)


def print_heading(title):
    print(f"\n{title}")
    print_row("", "figure", "spread", "target")
