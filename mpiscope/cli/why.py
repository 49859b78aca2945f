"""`mpiscope why`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from mpiscope._errors import Error
from mpiscope._log import say


def why(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PID | FILE...]",
            help="A rank or its launcher, or saved outputs of --json to merge. "
            "With neither, your jobs on this node are listed.",
        ),
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Look at each of your jobs on this node.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON a job.")] = False,
) -> None:
    """Show where the ranks of a running job wait. It need not have been started with mpiscope."""
    import msgspec

    from mpiscope.why import jobs, text
    from mpiscope.why.look import look_at
    from mpiscope.why.report import merge_files

    if targets and every:
        raise Error("--all finds the jobs itself. Leave it out, or give no PID and no file.")
    if not targets:
        found = jobs.own_jobs(jobs.read_processes())
        if not found:
            say("You have no MPI job on this node.")
        if not every:
            for job in found:
                pids = {rank: process.pid for rank, process in sorted(job.ranks.items())}
                row = {"pid": job.launcher, "command": job.command, "size": job.size, "pids": pids}
                typer.echo(json.dumps(row) if as_json else text.job_text(job))
            return
        reports = list(map(look_at, found))
    elif len(targets) == 1 and targets[0].isdecimal():
        reports = [look_at(jobs.job_of(int(targets[0]), jobs.read_processes()))]
    else:
        reports = merge_files(list(map(Path, targets)))
    for number, report in enumerate(reports):
        words = text.report_text(report)
        if as_json:
            more = {"verdict": report.verdict, "absent": report.absent, "text": words}
            typer.echo(json.dumps(msgspec.to_builtins(report) | more))
        else:
            typer.echo(f"\n{words}" if number else words)
    if any(not any(rank.threads for rank in report.ranks) for report in reports):
        raise typer.Exit(2)
