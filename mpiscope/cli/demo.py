"""`mpiscope demo`."""

import contextlib
import importlib.resources
import math
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from mpiscope._errors import Error
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination, say

_ENGINES = 4
_CELL_S = 5.0


def demo(
    duration: Annotated[
        float | None,
        typer.Option(metavar="S", help="Stop after so many seconds. By default, at Ctrl-C."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="Keep the recording, in this directory."
        ),
    ] = None,
    mpi: options.Mpi = None,
) -> None:
    """Watch 4 engines solve the heat equation."""
    if duration is not None and not duration > 0:
        raise Error(f"--duration must be a number of seconds above zero, not {duration}.")
    import ipyparallel as ipp

    import mpiscope

    interrupt_on_termination()
    say(f"Starting {_ENGINES} engines.")
    solver = importlib.resources.files("mpiscope.cli").joinpath("heat.py").read_text("utf-8")
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="mpiscope-demo-") as scratch,
        mpiscope.start(_ENGINES, output=output or scratch, mpi=mpi) as scope,
    ):
        engines = scope.client[:]
        try:
            engines.execute(solver).get()
            print(scope.url, flush=True)
            say("Open that address in a browser. Ctrl-C stops the demo.")
            deadline = time.monotonic() + (duration or math.inf)
            while (left_s := deadline - time.monotonic()) > 0:
                engines.execute(f"plate.solve(seconds={min(left_s, _CELL_S):.3f})").get()
        except (ipp.RemoteError, ipp.error.EngineError) as error:
            raise Error(f"The demo's solver failed: {error}") from None
        steps = engines.pull("plate.steps", targets=scope.client.ids[0], block=True)
        calls = scope.profile()["calls"].sum()
        say(f"The solver took {steps:,} steps, and made {calls:,} MPI calls.")
