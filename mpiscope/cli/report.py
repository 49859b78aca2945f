"""`mpiscope report`."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.cli.steps import only_recording, only_step
from mpiscope.cli.terminal import interrupt_on_termination, progress_bar


def report(
    directory: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR...",
            help="A recording, finished or still growing. Several make a scaling study.",
        ),
    ],
    against: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="An earlier recording to compare it with, by line."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the main views to a new file that works offline."),
    ] = None,
    weak: Annotated[
        bool,
        typer.Option("--weak", help="In a scaling study, each rank has a fixed share of work."),
    ] = False,
) -> None:
    """Print a recording's efficiency, findings and costliest lines, or how several scale."""
    if as_json and html is not None:
        raise Error("A report is either --json or --html. Ask for one at a time.")
    # Polars reads these when it is imported.
    os.environ.update(_processes.KEEP_POLARS_MEMORY | dict(os.environ))
    _processes.keep_freed_memory()
    if len(directory) == 1:
        if weak:
            raise Error("--weak is for a scaling study. Give two or more recordings.")
        may_list = against is None and html is None
        only = only_recording(directory[0], "report", as_json) if may_list else directory[0]
        if only is not None:
            _report_run(only_step(only), against and only_step(against), as_json, html)
    elif against is not None:
        raise Error("--against compares one recording with another. Give one DIR, or leave it out.")
    else:
        _report_scaling(directory, weak, as_json, html)


def _report_run(directory: Path, against: Path | None, as_json: bool, html: Path | None) -> None:
    from mpiscope.analysis.report import build_report
    from mpiscope.analysis.waits.wait_times import match_ahead
    from mpiscope.cli.report_text import print_report
    from mpiscope.recording.reader import Reader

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
    with progress_bar() as bar:
        for each in filter(None, (snapshot, earlier)):
            task = bar.add_task("Finding waits", total=each.count_after(0))
            match_ahead(each, partial(bar.advance, task))
        bar.add_task("Summing up", total=None)
        built = build_report(snapshot, earlier)
    if as_json:
        print(json.dumps(built, indent=2))
    else:
        print_report(built)


def _report_scaling(directories: list[Path], weak: bool, as_json: bool, html: Path | None) -> None:
    from mpiscope.analysis.compute.scaling import build_report
    from mpiscope.cli.report_text import print_scaling
    from mpiscope.export.new_file import new_file
    from mpiscope.recording.reader import Reader

    snapshots = [Reader(only_step(each).absolute()).snapshot() for each in directories]
    if html is not None:
        interrupt_on_termination()
        with new_file(html) as file:
            from mpiscope.dashboard.page.scaling_report import scaling_page

            file.write(scaling_page(build_report(snapshots, weak)).encode(errors="replace"))
        say(f"Wrote {html}.")
    elif as_json:
        print(json.dumps(build_report(snapshots, weak), indent=2))
    else:
        print_scaling(build_report(snapshots, weak))
