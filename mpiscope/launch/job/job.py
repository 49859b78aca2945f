"""A plain job: a command under the MPI's launcher, watched."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Self

from mpiscope._errors import Error
from mpiscope._wording import ranks_text
from mpiscope.launch.mpi.launcher import find_launcher
from mpiscope.launch.mpi.variables import follow_environment
from mpiscope.launch.output import DEFAULT_BUDGET, Output, launch_info
from mpiscope.launch.reaper import JobReaper


class Job:
    """Everything but the launch happens at once, so that bad input starts no rank."""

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
    ) -> None:
        found = find_launcher(size, mpi, launcher, cvars, tools, command[0])
        followed = follow_environment(found.mpi, found.environment, watch, subscribe, tools)
        self.command = found.command_for(command)
        info = launch_info(self.command, tools, cvars)
        self._output = Output(output, budget, size, info, hub_address, found.spans_nodes)
        self.path = self._output.path
        self.collector = self._output.collector
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        try:
            added = {**followed, **self.collector.rank_environment(tools)}
            if self.collector.listens_on is not None:
                found = found.forwarding({**found.environment, **added})
            self._launched = found.command_for(command)
            self._environment = {**found.environment, **added}
            self._reaper = JobReaper()
        except BaseException:
            self._output.discard()
            raise

    def launch(self, **popen_options: Any) -> subprocess.Popen[bytes]:
        """Start the launcher, by default on this process's standard streams."""
        try:
            self._process = subprocess.Popen(
                self._launched, env=os.environ | self._environment, **popen_options
            )
        except OSError as error:
            raise Error(f"Cannot run the launcher {self.command[0]}: {error.strerror}.") from None
        self._reaper.guard(self._process.pid)
        return self._process

    def note_segments(self) -> None:
        """Have `close` remove the shared memory that MPI has now, should the ranks be killed."""
        self._reaper.note_segments()

    def abort(self) -> None:
        """End the ranks and their launcher now. Any thread may call this."""
        self._reaper.end()

    def close(self) -> None:
        """End the job if it still runs, and finish its recording. A failed launch leaves none."""
        if self._closed:
            return
        self._closed = True
        self._reaper.close()
        if self._process is None:
            self._output.discard()
            return
        status = self._process.wait()
        self.collector.update_info({"exit_status": status})
        self.collector.close()
        if status != 0 and not self.saw_ranks():
            self._output.discard()

    def saw_ranks(self) -> bool:
        """Whether any process of the job has reached the recording."""
        return bool(self._hosts())

    def unreached(self) -> str | None:
        """Advice, if ranks that may have been on other nodes have not reached the recording."""
        hosts = self._hosts()
        if self.collector.listens_on is None or (hosts and None not in hosts.values()):
            return None
        unseen = [rank for rank, host in hosts.items() if host is None]
        return (
            f"Nothing of {ranks_text(unseen) if unseen else 'the job'} reached the hub. The "
            "launcher must pass LD_PRELOAD and MPISCOPE_* on to other nodes, and these must reach "
            "this one, at the address that --hub-address chooses."
        )

    def _hosts(self) -> dict[int, str | None]:
        from mpiscope.recording.reader import Reader

        if not self.path.exists():
            return {}
        return dict(Reader(self.path).snapshot().table("ranks").select("rank", "host").iter_rows())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
