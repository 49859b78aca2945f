"""`mpiscope run`."""

import enum
import resource
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination

if TYPE_CHECKING:
    from mpiscope.run.settings import RunSettings

# The address space in which the hub can load Polars and write a small recording.
_LEAST_ADDRESS_BYTES = 400_000_000


class OnHang(enum.StrEnum):
    REPORT = "report"
    ABORT = "abort"


def run(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND",
            help="After `--`: what each rank runs, a launch line or a job script.",
        ),
    ],
    ranks: options.Ranks = None,
    launcher: options.Launcher = None,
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
    tool: options.Tools = None,
    reserve: Annotated[
        int,
        typer.Option(
            metavar="N", help="Start N more processes for a tool, hidden from the program."
        ),
    ] = 0,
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
    hub_address: options.HubAddress = None,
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
    """Run an MPI program, a launch line or a job script, watched."""
    from mpiscope._processes import use_few_addresses
    from mpiscope.launch.job.foreground import exit_like
    from mpiscope.run.settings import RunSettings

    if hang_after is not None and not 0 < hang_after < 1e9:
        raise Error(f"--hang-after takes seconds above zero, such as 10, not {hang_after}.")
    if 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _LEAST_ADDRESS_BYTES:
        say("`ulimit -v` may leave too little memory to record. Raise it to 500000 or more.")
    # ZeroMQ aborts a process that has no room left for its threads.
    use_few_addresses()
    defaults = RunSettings()
    settings = RunSettings(
        output=None if output is None else str(output),
        dashboard=not no_dashboard,
        tools=tool or [],
        cvars=dict(map(assignment, cvar or ())),
        watch=watch or [],
        subscribe=subscribe or [],
        mpi=None if mpi is None else str(mpi),
        hub_address=hub_address,
        budget=defaults.budget if budget is None else budget,
        sample_rate=defaults.sample_rate if sample_rate is None else sample_rate,
        check=check,
        reserve=reserve,
        hang_after_s=hang_after,
        abort_on_hang=on_hang is OnHang.ABORT,
    )
    interrupt_on_termination()
    exit_like(_run(command, settings, ranks, launcher))


def _run(
    command: list[str], settings: "RunSettings", ranks: int | None, launcher: str | None
) -> int:
    from mpiscope.launch.mpi import launch_line, library, rank_variables
    from mpiscope.launch.mpi.launcher import check_reserve
    from mpiscope.run import inside, one_launch, script

    check_reserve(settings.reserve, ranks, settings.tools)
    if ranks is not None or launcher is not None or launch_line.is_launcher(command[0]):
        return one_launch.run(one_launch.prepare(command, settings, ranks, launcher), settings)
    if rank_variables.is_rank():
        return inside.run(command, settings)
    if library.loads_mpi(command[0]):
        raise Error(
            "Say how many ranks to start: -n 4, or your own launch line, as in "
            "`mpiscope run -- mpiexec -n 4 ...`."
        )
    return script.run(command, settings)


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise Error(f"--cvar takes NAME=VALUE, not {text!r}.")
    return name, value
