"""`mpiscope run`."""

import contextlib
import enum
import shlex
import threading
from typing import TYPE_CHECKING, Annotated

import typer

from mpiscope._errors import Error
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination, say

if TYPE_CHECKING:
    from mpiscope.dashboard.server.process import DashboardProcess


_HANG_STATUS = 86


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
    output: options.Output = None,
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
    hang_after: Annotated[
        float | None,
        typer.Option(metavar="S", help="Explain waits of this many seconds. 3 by default."),
    ] = None,
    on_hang: Annotated[
        OnHang, typer.Option(help="With abort, a certain hang ends the job with exit status 86.")
    ] = OnHang.REPORT,
) -> None:
    """Run an MPI program, watched."""
    from mpiscope.dashboard.server.process import DashboardProcess
    from mpiscope.launch.job.foreground import exit_like, run_in_foreground
    from mpiscope.launch.job.job import Job
    from mpiscope.launch.output import DEFAULT_BUDGET
    from mpiscope.launch.watcher import Watcher

    if ranks is None and launcher is None:
        raise Error('Say how many ranks to start: -n 4, or --launcher "srun -n 512".')
    if hang_after is not None and not 0 < hang_after < 1e9:
        raise Error(f"--hang-after takes seconds above zero, such as 10, not {hang_after}.")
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
    )
    aborted = threading.Event()

    def end_hang() -> None:
        if on_hang is OnHang.ABORT and not aborted.is_set():
            aborted.set()
            say("Ending the job, as --on-hang abort asks.")
            job.abort()

    with job, contextlib.ExitStack() as stack:
        if hang_after is not None:
            job.collector.update_info({"hang_after_s": hang_after})
        stack.callback(Watcher(job.path, say, on_certain=end_hang).close)
        if not no_dashboard:
            dashboard = DashboardProcess(job.path, job.collector.control_address)
            ended = threading.Event()
            stack.callback(dashboard.close)
            stack.callback(ended.set)
            # The program does not wait for its dashboard.
            threading.Thread(target=_announce, args=(dashboard, ended), daemon=True).start()
        status = run_in_foreground(job)
    if job.saw_ranks():
        say(f"To see the recording: mpiscope view {shlex.quote(str(job.path))}")
    elif status != 0:
        ending = f"with status {status}" if status > 0 else f"by signal {-status}"
        say(
            f"The launcher ended {ending} before any rank was watched, so there is no "
            f"recording. The command was: {shlex.join(job.command)}"
        )
    else:
        say(f"The recording in {job.path} is empty: no MPI call of this job was seen.")
    if job.path.exists() and (advice := job.unreached()):
        say(advice)
    exit_like(_HANG_STATUS if aborted.is_set() else status)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise Error(f"--cvar takes NAME=VALUE, not {text!r}.")
    return name, value


def _announce(dashboard: "DashboardProcess", ended: threading.Event) -> None:
    try:
        message = f"The dashboard is at {dashboard.url}"
    except (Error, OSError, ValueError) as error:
        message = f"The program runs on without a dashboard. {error}"
    if not ended.is_set():
        say(message)
