"""`mpiscope report`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def report(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A recording, finished or still growing.")
    ],
    against: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="An earlier recording to compare it with, by line."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Print a recording's findings, top call sites, waits and losses."""
    from mpiscope.analysis.summary import summarize
    from mpiscope.cli.report_text import print_summary
    from mpiscope.recording.reader import Reader

    snapshot = Reader(directory.absolute()).snapshot()
    earlier = None if against is None else Reader(against.absolute()).snapshot()
    summary = summarize(snapshot, earlier)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
