"""`mpiscope export`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination, progress_bar, say


class Format(enum.StrEnum):
    PERFETTO = "perfetto"


def export(
    directory: options.Recording,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="PATH", help="The file to write, a new one.")
    ],
    kind: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.PERFETTO,
) -> None:
    """Write a recording's calls, messages and regions as a trace for another viewer."""
    from mpiscope._wording import count_text, printable
    from mpiscope.export.new_file import new_file
    from mpiscope.export.perfetto import write_trace
    from mpiscope.recording.reader import Reader

    snapshot = Reader(directory.absolute()).snapshot()
    interrupt_on_termination()
    with new_file(output) as file, progress_bar() as progress:
        written = write_trace(snapshot, file, progress)
    for gap in written.gaps:
        say(f"Incomplete: {printable(gap)}")
    calls, arrows = count_text(written.calls, "call"), count_text(written.arrows, "message arrow")
    say(f"Wrote {calls} and {arrows} to {output}. Open it at https://ui.perfetto.dev.")
