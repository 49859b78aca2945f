"""`mpiscope report`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.cli import options
from mpiscope.cli.terminal import interrupt_on_termination, progress_bar


def report(
    directory: options.Recording,
    against: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="An earlier recording to compare it with, by line."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the main views to a new file that works offline."),
    ] = None,
) -> None:
    """Print a recording's findings, top call sites, waits and losses."""
    from mpiscope.analysis.report import build_report
    from mpiscope.cli.report_text import print_report
    from mpiscope.recording.reader import Reader

    if as_json and html is not None:
        raise Error("A report is either --json or --html. Ask for one at a time.")
    snapshot = Reader(directory.absolute()).snapshot()
    earlier = None if against is None else Reader(against.absolute()).snapshot()
    if html is not None:
        from mpiscope.export.new_file import new_file

        interrupt_on_termination()
        with new_file(html) as file, progress_bar() as bar:
            # Panel is slow to load, so a bad FILE is refused first.
            from mpiscope.dashboard.page.report import report_page

            page = report_page(snapshot, earlier, partial(bar.track, description="Drawing views"))
            file.write(page.encode(errors="replace"))
        say(f"Wrote {html}.")
        return
    built = build_report(snapshot, earlier)
    if as_json:
        print(json.dumps(built, indent=2))
    else:
        print_report(built)
