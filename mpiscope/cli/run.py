"""`mpiscope run`."""

import contextlib
import enum
import resource
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpiscope._errors import Error
from mpiscope._log import hint, log, say
from mpiscope._wording import count_text, ranks_text
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination

if TYPE_CHECKING:
    from mpiscope.launch.job.job import Job

# The address space in which the hub can load Polars and write a small recording.
_LEAST_ADDRESS_BYTES = 400_000_000
_CHECK_STATUS = 87


class OnHang(enum.StrEnum):
    REPORT = "report"
    ABORT = "abort"


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="What each rank runs, after `--`.")
    ],
    ranks: Annotated[
        int | None, typer.Option("-n", metavar="N", help="The number of ranks.")
    ] = None,
    launcher: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help='Your own launcher, such as "srun -n 512".'),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help="The recording's directory, new or empty. By default a new one here.",
        ),
    ] = None,
    no_dashboard: Annotated[bool, typer.Option("--no-dashboard", help="Only record.")] = False,
    tool: Annotated[
        list[str] | None,
        typer.Option(metavar="T", help="A tool to put below the recorder. Repeatable."),
    ] = None,
    cvar: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Set a control variable. Repeatable."),
    ] = None,
    watch: Annotated[
        list[str] | None,
        typer.Option(metavar="PVAR", help="Sample a pvar: NAME or NAME:CLASS. Repeatable."),
    ] = None,
    subscribe: Annotated[
        list[str] | None, typer.Option(metavar="EVENT", help="Record an event. Repeatable.")
    ] = None,
    mpi: options.Mpi = None,
    hub_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:PORT]", help="The address or interface at which other nodes reach this."
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most disk space to use. 2GiB by default."),
    ] = None,
    sample_rate: Annotated[
        int | None,
        typer.Option(
            metavar="HZ", help="Samples of each thread a second. 100 by default; 0 for none."
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Also check buffers. A certain error turns exit status 0 into 87."
        ),
    ] = False,
    hang_after: Annotated[
        float | None,
        typer.Option(metavar="S", help="Explain waits of this many seconds. 3 by default."),
    ] = None,
    on_hang: Annotated[
        OnHang, typer.Option(help="With abort, a certain hang ends the job with exit status 86.")
    ] = OnHang.REPORT,
) -> None:
    """Run an MPI program, watched."""
    from mpiscope._processes import use_few_addresses
    from mpiscope.collect.client.collector import DEFAULT_SAMPLE_RATE
    from mpiscope.launch.fault_reporter import FaultReporter
    from mpiscope.launch.job.foreground import exit_like, run_in_foreground
    from mpiscope.launch.job.job import Job
    from mpiscope.launch.new_recording import DEFAULT_BUDGET

    if ranks is None and launcher is None:
        raise Error('Say how many ranks to start: -n 4, or --launcher "srun -n 512".')
    if hang_after is not None and not 0 < hang_after < 1e9:
        raise Error(f"--hang-after takes seconds above zero, such as 10, not {hang_after}.")
    if 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _LEAST_ADDRESS_BYTES:
        say("`ulimit -v` may leave too little memory to record. Raise it to 500000 or more.")
    # ZeroMQ aborts a process that has no room left for its threads.
    use_few_addresses()
    interrupt_on_termination()
    job = Job(
        command,
        ranks,
        output=output,
        budget=DEFAULT_BUDGET if budget is None else budget,
        tools=tool or (),
        cvars=dict(map(_assignment, cvar or ())),
        watch=watch or (),
        subscribe=subscribe or (),
        mpi=mpi,
        launcher=launcher,
        hub_address=hub_address,
        sample_rate=DEFAULT_SAMPLE_RATE if sample_rate is None else sample_rate,
        check=check,
    )
    faults = FaultReporter(lambda fault: say(fault.text))
    status = None
    try:
        with job:
            if hang_after is not None:
                job.collector.update_info({"hang_after_s": hang_after})
            with contextlib.nullcontext() if no_dashboard else _dashboard(job):
                status = run_in_foreground(job, on_hang is OnHang.ABORT, faults)
        found = None if job.outcome is None else job.outcome.faults
        faults.report(found or [])
        _print_outcome(job, status)
        if check and status == 0 and (errors := sum(each.is_error for each in found or ())):
            say(f"Found {count_text(errors, 'error')}, so the exit status is {_CHECK_STATUS}.")
            status = _CHECK_STATUS
    except Exception as error:
        # Once the job has run, the exit status is its own.
        if status is None:
            raise
        log.warning("Failed while finishing the recording", exc_info=True)
        say(f"The recording could not be finished: {error!r}. {hint()}")
    exit_like(status)


def _print_outcome(job: "Job", status: int) -> None:
    if job.outcome is None:
        say(f"The recording in {job.path} could not be read. {hint()}")
        return
    if job.outcome.faults is None:
        say(f"The recording could not be checked for faults. {hint()}")
    if hosts := job.outcome.hosts:
        say(f"To see the recording: mpiscope view {shlex.quote(str(job.path))}")
    elif status != 0:
        ending = f"with status {status}" if status > 0 else f"by signal {-status}"
        say(
            f"The launcher ended {ending} before any rank was watched, so there is no "
            f"recording. The command was: {shlex.join(job.command)}\n{hint()}"
        )
        return
    else:
        say(f"The recording in {job.path} is empty: no MPI call of this job was seen. {hint()}")
    unseen = [rank for rank, host in hosts.items() if host is None]
    if job.collector.listens_on is not None and (unseen or not hosts):
        say(
            f"Nothing of {ranks_text(unseen) if unseen else 'the job'} reached the hub. The "
            "launcher must pass LD_PRELOAD and MPISCOPE_* on to other nodes, and these must reach "
            "this one, at the address that --hub-address chooses."
        )


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise Error(f"--cvar takes NAME=VALUE, not {text!r}.")
    return name, value


@contextlib.contextmanager
def _dashboard(job: "Job") -> Iterator[None]:
    """Serves the dashboard. A thread prints its address, so that the program need not wait."""
    from mpiscope.dashboard.server.process import DashboardProcess

    def announce() -> None:
        try:
            message = f"The dashboard is at {dashboard.url}"
        except (Error, OSError, ValueError) as error:
            message = f"The program runs on without a dashboard. {error}"
        if not ended.is_set():
            say(message)

    ended = threading.Event()
    try:
        dashboard = DashboardProcess(job.path, job.collector.client_address)
    except Error as error:
        say(f"The program runs without a dashboard. {error}")
        yield
        return
    try:
        threading.Thread(target=announce, daemon=True).start()
        yield
    finally:
        ended.set()
        # Pages get their last refresh from the finished recording.
        with contextlib.closing(dashboard):
            job.close()
