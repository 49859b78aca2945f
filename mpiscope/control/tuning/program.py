"""Tunes a command. Each trial is a launch, and one generation of a recording."""

import contextlib
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mpiscope._errors import Error
from mpiscope._wording import printable, shortened
from mpiscope.analysis.compute.working_time import run_ns
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.control.tuning import tuner
from mpiscope.control.tuning.candidates import Candidates, Named, assignments
from mpiscope.control.tuning.launches import Launches
from mpiscope.control.tuning.profile import Profile, read_profile
from mpiscope.control.tuning.search import Settings, TrialError
from mpiscope.launch.mpi.launch_line import check_program, is_launcher, read_line
from mpiscope.launch.mpi.launcher import find_launcher
from mpiscope.launch.mpi.variables import list_variables
from mpiscope.launch.new_recording import DEFAULT_BUDGET, NewRecording, launch_info
from mpiscope.protocol.tuning import TuningState
from mpiscope.recording.reader import Reader

# Totals are all that a trial needs, and the stream would take time from the ranks.
_NO_STREAM = {"MPISCOPE_CVAR_mpiscope_recording": "off"}
_LONGEST_SUBJECT = 200


class Program:
    """Making one checks the settings, and runs nothing. The arguments are those of `Job`."""

    relaunches_first_run = True

    def __init__(
        self,
        command: Sequence[str],
        size: int | None,
        named: Named | None = None,
        *,
        cvars: Mapping[str, str] | None = None,
        tools: Sequence[str] = (),
        mpi: Path | None = None,
        launcher: str | None = None,
    ) -> None:
        words = " ".join(launch_info([shlex.join(command)], (), None)["command"])
        self.subject = printable(shortened(words, _LONGEST_SUBJECT))
        self._named, self._given, self._tools = named, dict(cvars or {}), list(tools)
        if size is not None or launcher is not None:
            check_program(command, size)
            if shutil.which(command[0]) is None:
                raise Error(f"{command[0]!r} was not found. Put it on PATH, or give its path.")
            self._launcher = find_launcher(size, mpi, launcher, cvars, tools, command[0])
        elif is_launcher(command[0]):
            self._launcher, command = read_line(command, mpi, self._given, tools, True)
        else:
            raise Error(
                "Say how many ranks to start: -n 4, or your own launch line, as in "
                "`mpiscope tune -- mpiexec -n 4 ...`."
            )
        self._command = command
        tuner.check_values(self._launcher.mpi, named or {}, self._tools)
        self.cost_s: dict[bool, float] = {}

    def tune(
        self,
        seconds: float,
        on_change: Callable[[TuningState], None] = lambda state: None,
        output: Path | None = None,
        hub_address: str | None = None,
    ) -> TuningState:
        """The recording of the trials is kept only if it has an `output`."""
        state = TuningState(self.subject, tuner.check_seconds(seconds))
        found = self._launcher
        info = launch_info(found.command_for(self._command), self._tools, self._given)
        with contextlib.ExitStack() as held:
            path = output or Path(held.enter_context(tempfile.TemporaryDirectory()))
            recording = NewRecording(
                path, DEFAULT_BUDGET, found.size, info, hub_address, found.spans_nodes, 0
            )
            self._collector = recording.collector
            held.callback(lambda: self._collector.close() if state.trials else recording.discard())
            self._collector.wait_until_ready()
            self._reader, self._generation = Reader(recording.path), -1
            self._launches = held.enter_context(contextlib.closing(Launches(found, self._command)))

            def publish() -> None:
                self._collector.update_info(state.to_info())
                on_change(state)

            tuner.tune(self, self._named, state, publish)
        return state

    def first_run(self, timeout_s: float) -> tuple[float, Profile]:
        try:
            time_s = self._run({}, timeout_s)
        except TrialError as error:
            said = printable(self._launches.output_tail)
            raise Error(
                "The program must succeed under the starting settings, within the tuning's time. "
                + (f"{error} Its output ends with:\n{said}" if said else str(error))
            ) from None
        self.cost_s[True] = self._launches.first_s or time_s
        self._profile = read_profile(self._reader.snapshot(), EVERYTHING, time_s)
        if self._profile.vendor is None:
            self._profile = self._with_listed_cvars(self._profile)
        return time_s, self._profile

    def plan(self, cvars: list[Candidates], named: Named, notes: list[str]) -> list[Candidates]:
        return cvars

    def measure(self, settings: Settings, relaunch: bool) -> float:
        return self._run(_NO_STREAM | tuner.environment(self._profile, assignments(settings)), 0)

    def _run(self, variables: Mapping[str, str], first_timeout_s: float) -> float:
        self._generation += 1
        if self._generation:
            self._collector.next_generation()
        watching = self._collector.rank_environment(self._tools)
        self._launches.run({**variables, **watching}, first_timeout_s)
        self._collector.sync()
        time_ns = run_ns(self._reader.snapshot(), self._generation)
        if time_ns is None:
            raise TrialError("Not all of its ranks were seen to initialize MPI.")
        return time_ns / 1e9

    def _with_listed_cvars(self, profile: Profile) -> Profile:
        """For ranks that reported no catalog. A name that the library lacks is then a tool's."""
        unknown = {"provider": "", "choices": None, "description": None, "value": None}
        cvars = {name: dict(unknown) for name in (self._named or ()) if self._tools}
        # The starting settings reach the list as they reach the ranks.
        mpi = replace(self._launcher.mpi, environment=self._launcher.environment)
        cvars |= {row["name"]: row for row in list_variables(mpi).rows if row["kind"] == "cvar"}
        return replace(profile, cvars=cvars, given=self._given)
