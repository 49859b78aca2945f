"""`mpiscope demo`."""

import contextlib
import math
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer

from mpiscope._errors import Error, IncompleteWarning
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination, say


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
    from mpiscope.demo.scenes import ENGINES, RING_RECORDS, SCENES

    if duration is not None and not duration > 0:
        raise Error(f"--duration must be a number of seconds above zero, not {duration}.")
    if scene not in SCENES:
        raise Error(f"There is no scene {scene!r}. The scenes are: {', '.join(SCENES)}.")
    import mpiscope
    from mpiscope.demo.runner import SceneRunner

    interrupt_on_termination()
    os.environ["MPISCOPE_RING_RECORDS"] = str(RING_RECORDS)
    # One scene loses records on purpose, and the dashboard says so.
    warnings.simplefilter("ignore", IncompleteWarning)
    say(f"Starting {ENGINES} engines.")
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="mpiscope-demo-") as scratch,
        mpiscope.start(
            ENGINES,
            output=output or Path(scratch, "recording"),
            mpi=mpi,
            audience_address=audience_address,
        ) as scope,
    ):
        url = scope.url
        runner = SceneRunner(scope, Path(scratch, "stop"), scene)
        print(url, flush=True)
        say("Open that address in a browser. Ctrl-C stops the demo.")
        if audience_address is not None:
            say(f"The audience's link is {scope.audience_url}")
        runner.run_until(time.monotonic() + (duration or math.inf))
        say(f"The engines made {scope.profile()['calls'].sum():,} MPI calls.")
