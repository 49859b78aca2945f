"""A plain job: a command under the MPI's launcher, watched."""

import enum
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from mpiscope._errors import Error
from mpiscope._processes import run_module
from mpiscope.collect.client.collector import DEFAULT_SAMPLE_RATE
from mpiscope.launch.mpi.forwarding import forwarding
from mpiscope.launch.mpi.launch_line import check_program, read_line
from mpiscope.launch.mpi.launcher import check_reserve, find_launcher
from mpiscope.launch.mpi.variables import watch_environment
from mpiscope.launch.new_recording import DEFAULT_BUDGET, NewRecording, launch_info
from mpiscope.launch.reaper import JobReaper
from mpiscope.protocol.hang_reports import Outcome
from mpiscope.recording.directory import MANIFEST


class JobState(enum.Enum):
    """`launch` leads from PREPARED to LAUNCHED, and `close` from either to CLOSED."""

    PREPARED = enum.auto()
    LAUNCHED = enum.auto()
    CLOSED = enum.auto()


class Job:
    """Making one checks the settings and starts the recording, so bad input starts no rank.

    With neither `size` nor `launcher`, `command` is a whole launch line.
    """

    def __init__(
        self,
        command: Sequence[str],
        size: int | None,
        *,
        output: str | os.PathLike[str] | None = None,
        budget: int | str = DEFAULT_BUDGET,
        tools: Sequence[str] = (),
        cvars: Mapping[str, object] | None = None,
        watch: Sequence[str] = (),
        subscribe: Sequence[str] = (),
        mpi: str | os.PathLike[str] | None = None,
        launcher: str | Sequence[str] | None = None,
        hub_address: str | None = None,
        sample_rate: int = DEFAULT_SAMPLE_RATE,
        check: bool = False,
        reserve: int = 0,
    ) -> None:
        if reserve and ":" in command:
            raise Error("--reserve works with one program, not with several joined by a colon.")
        if size is None and launcher is None:
            check_reserve(reserve, size, tools)
            found, command = read_line(command, mpi, cvars or {}, tools, bool(watch or subscribe))
        else:
            check_program(command, size)
            found = find_launcher(size, mpi, launcher, cvars, tools, command[0], reserve)
        watches = watch_environment(found.mpi, found.environment, watch, subscribe, tools)
        self.command = found.command_for(command)
        info = launch_info(self.command, tools, cvars, reserve)
        if found.mpi.library is not None:
            info["mpi_library"] = str(found.mpi.library)
        self._recording = NewRecording(
            output, budget, size, info, hub_address, found.spans_nodes, sample_rate, check
        )
        self.path, self.collector = self._recording.path, self._recording.collector
        self._state = JobState.PREPARED
        # Whether it was told to end, so that its ranks' deaths are no crash.
        self.was_stopped = False
        try:
            added = {**watches, **self.collector.rank_environment(tools)}
            if self.collector.listens_on is not None:
                found = forwarding(found, {**found.environment, **added})
            self._full_command = found.command_for(command)
            self._environment = {**found.environment, **added}
            self.reaper = JobReaper()
        except BaseException:
            self._recording.discard()
            raise

    def launch(self, **popen_options: Any) -> subprocess.Popen[bytes]:
        """Starts the launcher, by default on this process's standard streams."""
        assert self._state is JobState.PREPARED
        try:
            self._process: subprocess.Popen[bytes] = subprocess.Popen(
                self._full_command, env=os.environ | self._environment, **popen_options
            )
        except OSError as error:
            raise Error(f"Cannot run the launcher {self.command[0]}: {error.strerror}.") from None
        self._state = JobState.LAUNCHED
        self.reaper.track_process(self._process.pid)
        return self._process

    def close(self) -> None:
        """Ends the job if it still runs, and finishes its recording. Unlaunched, it leaves none."""
        before, self._state = self._state, JobState.CLOSED
        if before is JobState.CLOSED:
            return
        self.was_stopped |= before is JobState.LAUNCHED and self._process.poll() is None
        self.reaper.close()
        if before is JobState.PREPARED:
            self._recording.discard()
        else:
            status = self._process.wait()
            self.collector.update_info({"exit_status": status, "stopped": self.was_stopped})
            self.collector.close()

    def discard(self) -> None:
        """Once closed: removes the recording."""
        self._recording.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_outcome(path: Path) -> Outcome | None:
    """It has no hosts if no rank was recorded, and is None if the recording cannot be read.

    It has a summary if nobody watches the terminal, and so the dashboard.
    """
    if not (path / MANIFEST).exists():
        return Outcome({}, [])
    is_batch = sys.stderr is not None and not sys.stderr.isatty()
    printed = run_module("mpiscope.launch.job.outcome", path, *["--summary"] * is_batch)
    return msgspec.json.decode(printed.splitlines()[-1], type=Outcome) if printed else None
