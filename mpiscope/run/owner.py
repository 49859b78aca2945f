"""The process that owns the recording of a launch that we did not make. One rank starts it.

It has a session of its own, so that it outlasts the ranks when their launcher kills them. It holds
that rank's standard error, for which the launcher waits, so the job's log ends with its lines.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope._log import say, survive
from mpiscope.launch.fault_reporter import FaultReporter
from mpiscope.launch.job.foreground import HANG_STATUS
from mpiscope.launch.job.hang_process import HangProcess
from mpiscope.launch.job.job import read_outcome
from mpiscope.launch.mpi import rank_variables
from mpiscope.launch.mpi.library import find_mpi
from mpiscope.launch.mpi.variables import cvar_environment, watch_environment
from mpiscope.launch.new_recording import NewRecording, launch_info
from mpiscope.recording import directory
from mpiscope.run import closing_lines, dashboard, rendezvous
from mpiscope.run.settings import RunSettings

_ENDED = ("finished", "dead", "unreachable")
# How long ranks that have said that they failed, or that were never seen, are waited for.
_GRACE_S = 2.0


def start(
    module: str, command: Sequence[str], settings: RunSettings
) -> tuple[subprocess.Popen[bytes], dict[str, str]]:
    """Starts `module` as the owner of the directory that this rank has claimed.

    Gives its process, and what a rank adds to its environment.
    """
    assert settings.output is not None
    launch = rank_variables.this_launch()
    given = {"command": command, "settings": settings.to_text(), "launch": launch}
    with _processes.signals_blocked():
        process = _processes.spawn(module, given, stdout=subprocess.PIPE)
    assert process.stdout is not None
    if not process.stdout.readline():
        directory.remove_files(Path(settings.output))
        # It has said why.
        sys.exit(process.wait() or 2)
    environment = rendezvous.claim_or_join(Path(settings.output), launch.name)
    assert environment is not None
    return process, environment


class Owner:
    """Making one starts the recording. `admit` lets the ranks go on."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.settings = settings = RunSettings.from_text(given["settings"])
        self.launch = rank_variables.Launch(*given["launch"])
        rank_variables.forget()
        # The rank may be bound to one core, and would become a straggler if it had to share it.
        with survive("leaving the rank's cores", OSError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))
        info = launch_info(given["command"], settings.tools, settings.cvars)
        self._variables: dict[str, str] = {}
        if settings.cvars or settings.watch or settings.subscribe or settings.mpi:
            mpi = find_mpi(settings.mpi, given["command"][0])
            self._variables |= cvar_environment(mpi, settings.cvars, settings.tools)
            self._variables |= watch_environment(
                mpi, self._variables, settings.watch, settings.subscribe, settings.tools
            )
            self._variables |= mpi.environment if settings.mpi else {}
        self._recording = NewRecording(
            settings.output,
            settings.budget,
            self.launch.size,
            info,
            settings.hub_address,
            self.launch.spans_nodes,
            settings.sample_rate,
            settings.check,
            is_claimed=True,
        )
        self.path, self.collector = self._recording.path, self._recording.collector

    def admit(self, more: dict[str, str] | None = None) -> None:
        try:
            # Each rank adds these to its own.
            for name in ("LD_PRELOAD", "ASAN_OPTIONS"):
                os.environ.pop(name, None)
            added = self.collector.rank_environment(self.settings.tools)
            if self.settings.hang_after_s is not None:
                self.collector.update_info({"hang_after_s": self.settings.hang_after_s})
            rendezvous.publish(self.path, self.launch.name, self._variables | added | (more or {}))
        except BaseException:
            self._recording.discard()
            raise
        tell_rank("ready")

    def wait_for_ranks(self) -> None:
        """Returns when those that were seen have ended, or are out of reach."""
        from mpiscope.recording.reader import Reader

        self.collector.sync()
        reader, busy_s = Reader(self.path), time.monotonic()
        while (snapshot := reader.snapshot()).live:
            states = set(snapshot.table("ranks")["state"]).difference(_ENDED)
            if states - {"failed", "starting"}:
                busy_s = time.monotonic()
            elif not states or time.monotonic() > busy_s + _GRACE_S:
                return
            time.sleep(0.1)

    def close(self) -> None:
        rendezvous.withdraw(self.path)
        self.collector.close()


def tell_rank(word: str) -> None:
    with survive("telling the rank, which may have been killed", OSError):
        os.write(1, f"{word}\n".encode())


def main() -> int:
    given = _processes.read_settings()
    owner = Owner(given)
    owner.admit()
    settings, aborted = owner.settings, threading.Event()

    def abort() -> None:
        if settings.abort_on_hang and not aborted.is_set():
            aborted.set()
            say("Ending the job, as --on-hang abort asks.")
            owner.collector.update_info({"exit_status": HANG_STATUS, "stopped": True})
            tell_rank("abort")

    faults = FaultReporter(lambda fault: say(fault.text))
    with contextlib.ExitStack() as held:
        held.callback(owner.close)
        if settings.dashboard:
            held.enter_context(dashboard.serving(owner.path, owner.collector, owner.close))
        held.enter_context(contextlib.closing(HangProcess(owner.path, abort, faults)))
        # The rank closes its end of this pipe when its program has ended, or when it is killed.
        _processes.wait_for_no_reader(1)
        owner.wait_for_ranks()
    outcome = read_outcome(owner.path)
    faults.report((outcome and outcome.faults) or [])
    status = closing_lines.checked_status(0, settings.check * closing_lines.count_errors(outcome))
    closing_lines.print_outcome(owner.path, outcome, owner.collector.listens_on is not None)
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        say(str(error))
        sys.exit(2)
