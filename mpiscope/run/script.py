"""`mpiscope run` around a job script, each of whose launches is a step with a recording.

The probe's loader is preloaded into the script. Where it finds itself in a launcher, it puts this
module in the launcher's place, which then runs that launch line as `mpiscope run` would.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mpiscope._errors import Error
from mpiscope._log import say, survive
from mpiscope._processes import use_few_addresses
from mpiscope.collect.client import preloading
from mpiscope.launch.job.foreground import ForegroundProcess, exit_like
from mpiscope.launch.job.job import read_outcome
from mpiscope.launch.mpi.launch_line import LAUNCHERS
from mpiscope.launch.new_recording import parse_budget, parse_sample_rate
from mpiscope.recording import directory, steps
from mpiscope.run import closing_lines, one_launch
from mpiscope.run.settings import RunSettings

# The probe's steps.c reads the first two.
_PYTHON, _LAUNCHERS = "MPISCOPE_STEP_PYTHON", "MPISCOPE_STEP_LAUNCHERS"
_SETTINGS, _PRELOADED = "MPISCOPE_STEP_SETTINGS", "MPISCOPE_STEP_PRELOADED"


def run(command: Sequence[str], settings: RunSettings) -> int:
    parse_budget(settings.budget)
    parse_sample_rate(settings.sample_rate)
    wanted = None if settings.output is None else Path(settings.output)
    existed = wanted is not None and wanted.exists()
    path = directory.create(wanted)
    private = preloading.private_directory()
    try:
        library = preloading.boot_library_in(private)
        environment = os.environ | preloading.environment(library)
        environment |= {_PYTHON: sys.executable, _LAUNCHERS: f"/{'/'.join(LAUNCHERS)}/"}
        environment |= {_SETTINGS: replace(settings, output=str(path)).to_text()}
        with ForegroundProcess() as foreground:
            status = foreground.run(command, environment | {_PRELOADED: library})
    finally:
        shutil.rmtree(private, ignore_errors=True)
        directory.remove_files(path)
        if not (existed or steps.recordings_in(path)):
            with survive(f"removing {path}", OSError):
                path.rmdir()
    if not (recorded := steps.recordings_in(path)):
        say(
            f"There is no recording, because {command[0]} started no MPI ranks with mpiexec, "
            'mpirun or srun. For another launcher, use `mpiscope run --launcher "..."` there.'
        )
        return status
    if settings.check:
        errors = sum(closing_lines.count_errors(read_outcome(each)) for each in recorded)
        status = closing_lines.checked_status(status, errors)
    # A step has itself said how to see its recording.
    if len(recorded) > 1:
        say(f"Recorded {len(recorded)} steps. To see them: mpiscope view {shlex.quote(str(path))}")
    return status


def _run_step(line: list[str]) -> None:
    settings, preloaded = RunSettings.from_text(os.environ[_SETTINGS]), os.environ[_PRELOADED]
    # What this launcher starts, such as an srun, is no step of its own.
    for name in (_PYTHON, _LAUNCHERS, _SETTINGS, _PRELOADED):
        del os.environ[name]
    os.environ["LD_PRELOAD"] = os.environ["LD_PRELOAD"].replace(preloaded, "").strip(" :")
    use_few_addresses()
    assert settings.output is not None
    path = None
    try:
        path = steps.create_next(Path(settings.output))
        job = one_launch.prepare(line, replace(settings, output=str(path)), None, None)
        status = one_launch.run(job, settings, is_step=True)
    except Error as error:
        say(str(error))
        status = 2
    if path is not None and not os.listdir(path):
        path.rmdir()
    exit_like(status)


if __name__ == "__main__":
    _run_step(sys.argv[1:])
