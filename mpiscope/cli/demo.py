"""`mpiscope demo`."""

import contextlib
import math
from pathlib import Path
from typing import Annotated

import typer

from mpiscope._errors import Error
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination


def demo(
    scene: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help='The first scene: healthy, imbalanced, deadlocked, dropping or "stacked tools".',
        ),
    ] = "healthy",
    duration: Annotated[
        float | None,
        typer.Option(metavar="S", help="Stop after so many seconds. By default, at Ctrl-C."),
    ] = None,
    audience_address: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Also serve a link that can change nothing, on this address."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="Keep the recording, in this directory."
        ),
    ] = None,
    mpi: options.Mpi = None,
) -> None:
    """Watch 4 engines, in scenes that the dashboard switches."""
    from mpiscope.demo.scenes import SCENES

    if duration is not None and not duration > 0:
        raise Error(f"--duration must be a number of seconds above zero, not {duration}.")
    if scene not in SCENES:
        raise Error(f"There is no scene {scene!r}. The scenes are: {', '.join(SCENES)}.")
    from mpiscope.demo.runner import run_demo

    interrupt_on_termination()
    with contextlib.suppress(KeyboardInterrupt):
        run_demo(scene, duration or math.inf, output, mpi, audience_address)
