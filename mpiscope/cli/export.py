"""`mpiscope export`."""

from pathlib import Path
from typing import Annotated

import typer

from mpiscope._log import say
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination, progress_bar
from mpiscope.export.formats import Format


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
    from mpiscope.export.trace import Trace
    from mpiscope.recording.reader import Reader

    snapshot = Reader(directory.absolute()).snapshot()
    interrupt_on_termination()
    with new_file(output) as file, progress_bar() as progress:
        trace, writer = Trace(snapshot, progress), kind.writer()
        writer.write(trace, file)
    for gap in trace.gaps():
        say(f"Incomplete: {printable(gap)}")
    calls = count_text(trace.call_count, "call")
    arrows = count_text(trace.arrow_count, "message arrow")
    say(f"Wrote {calls} and {arrows} to {output}. {writer.HOW_TO_OPEN}")
