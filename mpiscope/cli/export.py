"""`mpiscope export`."""

from pathlib import Path
from typing import Annotated

import typer

from mpiscope._log import say
from mpiscope.cli import options
from mpiscope.cli.steps import only_step
from mpiscope.cli.terminal import interrupt_on_termination, progress_bar
from mpiscope.export.formats import Format


def export(
    directory: options.Recording,
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output",
            metavar="PATH",
            help="The file to write, or for otf2 and csv the directory. It must be new.",
        ),
    ],
    kind: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.PERFETTO,
) -> None:
    """Write a recording as a trace, a profile or tables for another tool."""
    from mpiscope._wording import printable
    from mpiscope.export.trace import Trace
    from mpiscope.recording.reader import Reader

    writer = kind.writer()
    snapshot = Reader(only_step(directory).absolute()).snapshot()
    interrupt_on_termination()
    with progress_bar() as progress:
        trace = Trace(snapshot, progress)
        written = writer.write(trace, output)
    for gap in trace.gaps():
        say(f"Incomplete: {printable(gap)}")
    say(f"Wrote {written} to {output}. {writer.HOW_TO_OPEN}")
