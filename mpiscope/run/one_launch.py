"""`mpiscope run` around one launch: ours, or the user's own line."""

import contextlib
import shlex
from collections.abc import Sequence

from mpiscope._log import hint, log, say
from mpiscope._wording import exit_text
from mpiscope.launch.fault_reporter import FaultReporter
from mpiscope.launch.job.foreground import run_in_foreground
from mpiscope.launch.job.job import Job, read_outcome
from mpiscope.run import closing_lines, dashboard
from mpiscope.run.settings import RunSettings


def prepare(
    command: Sequence[str], settings: RunSettings, ranks: int | None, launcher: str | None
) -> Job:
    """With neither `ranks` nor `launcher`, `command` is a whole launch line."""
    return Job(
        command,
        ranks,
        output=settings.output,
        budget=settings.budget,
        tools=settings.tools,
        cvars=settings.cvars,
        watch=settings.watch,
        subscribe=settings.subscribe,
        mpi=settings.mpi,
        launcher=launcher,
        hub_address=settings.hub_address,
        sample_rate=settings.sample_rate,
        check=settings.check,
        reserve=settings.reserve,
    )


def run(job: Job, settings: RunSettings, is_step: bool = False) -> int:
    """Returns the exit status. A script's step keeps its own under --check, and if it has no rank,
    as with `srun hostname`, it leaves no recording and says nothing."""
    faults = FaultReporter(lambda fault: say(fault.text))
    status = None
    try:
        with job, contextlib.ExitStack() as held:
            if settings.hang_after_s is not None:
                job.collector.update_info({"hang_after_s": settings.hang_after_s})
            if settings.dashboard:
                held.enter_context(dashboard.serving(job.path, job.collector, job.close))
            status = run_in_foreground(job, settings.abort_on_hang, faults)
        outcome = read_outcome(job.path)
        if outcome is not None and not outcome.hosts and (is_step or status != 0):
            job.discard()
            if not is_step:
                say(
                    f"The launcher ended {exit_text(status)} before any rank was watched, so there "
                    f"is no recording. The command was: {shlex.join(job.command)}\n{hint()}"
                )
            return status
        faults.report((outcome and outcome.faults) or [])
        if settings.check and not is_step:
            status = closing_lines.checked_status(status, closing_lines.count_errors(outcome))
        closing_lines.print_outcome(job.path, outcome, job.collector.listens_on is not None)
    except Exception as error:
        # Once the job has run, the exit status is its own.
        if status is None:
            raise
        log.warning("Failed while finishing the recording", exc_info=True)
        say(f"The recording could not be finished: {error!r}. {hint()}")
    return status
