"""Launches one command again and again, each time with other environment variables."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from mpiscope._errors import Error
from mpiscope._wording import exit_text
from mpiscope.control.tuning.search import TrialError
from mpiscope.launch.mpi.forwarding import forwarding
from mpiscope.launch.mpi.launcher import Launcher
from mpiscope.launch.reaper import JobReaper

_LAST_BYTES = 2000
# A launch counts as hung after this many times the first one's length, and these further seconds.
_HUNG_FACTOR, _HUNG_S = 3, 5.0


class Launches:
    """The command reads nothing, and only the end of its output is kept, in `output_tail`."""

    def __init__(self, launcher: Launcher, command: Sequence[str]) -> None:
        self._launcher, self._command = launcher, command
        self._reaper = JobReaper()
        # How long the first launch that succeeded took.
        self.first_s: float | None = None
        self.output_tail = ""

    def run(
        self,
        variables: Mapping[str, str],
        first_timeout_s: float,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises `TrialError` unless it succeeds in time. `check` may raise to end it."""
        first_s, launcher = self.first_s, self._launcher
        timeout_s = first_timeout_s if first_s is None else _HUNG_FACTOR * first_s + _HUNG_S
        if launcher.spans_nodes:
            launcher = forwarding(launcher, {**launcher.environment, **variables})
        command, started_s = launcher.command_for(self._command), time.monotonic()
        with tempfile.TemporaryFile() as output:
            try:
                process = subprocess.Popen(
                    command,
                    env={**os.environ, **launcher.environment, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise Error(f"Cannot run the launcher {command[0]}: {error.strerror}.") from None
            status = self._wait(process, timeout_s, check)
            output.seek(max(output.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
            self.output_tail = output.read().decode(errors="replace").strip()
        if status is None:
            raise TrialError(f"It had not ended after {timeout_s:,.0f} s, and was stopped.")
        if status != 0:
            raise TrialError(f"It ended {exit_text(status)}.")
        self.first_s = first_s or time.monotonic() - started_s

    def close(self) -> None:
        self._reaper.close()

    def _wait(
        self, process: subprocess.Popen[bytes], timeout_s: float, check: Callable[[], None]
    ) -> int | None:
        started_s, next_look_s = time.monotonic(), 0.2
        try:
            self._reaper.track_process(process.pid)
            while process.poll() is None and (age_s := time.monotonic() - started_s) < timeout_s:
                check()
                # A crash leaves MPI's shared memory behind. Looking takes time from the ranks.
                if age_s > next_look_s:
                    self._reaper.track_shared_memory()
                    next_look_s = 2 * age_s
                time.sleep(0.02)
            return process.poll()
        finally:
            if process.poll() is None:
                self._reaper.end_processes()
            process.wait()
