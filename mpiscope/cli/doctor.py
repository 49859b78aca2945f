"""`mpiscope doctor`."""

from typing import Annotated

import typer

from mpiscope.cli import options


def doctor(
    mpi: options.Mpi = None,
    launcher: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Your own launcher. It is given `-n 2`."),
    ] = None,
) -> None:
    """Name the MPI and what it offers, and check that two ranks can be watched."""
    from mpiscope.cli.terminal import interrupt_on_termination
    from mpiscope.launch.job.doctor import PROBLEM, run_checks

    interrupt_on_termination()
    healthy = True
    for check in run_checks(mpi, launcher):
        healthy &= check.state != PROBLEM
        head = f"{check.state:<9}{check.subject:<11}"
        typer.echo(head + check.text.strip().replace("\n", "\n" + " " * len(head)))
    raise typer.Exit(0 if healthy else 1)
