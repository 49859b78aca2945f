"""`mpiscope why`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope._wording import printable, ranks_text, shortened

if TYPE_CHECKING:
    from mpiscope.why.jobs import Job
    from mpiscope.why.report import Report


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
    from mpiscope.why import jobs
    from mpiscope.why.look import look_at
    from mpiscope.why.report import merge_files

    if targets and every:
        raise Error("--all finds the jobs itself. Leave it out, or give no PID and no file.")
    if not targets:
        found = jobs.own_jobs(jobs.read_processes())
        if not found:
            say("You have no MPI job on this node.")
        elif every:
            _print_reports(list(map(look_at, found)), as_json)
        else:
            _print_jobs(found, as_json)
    elif len(targets) == 1 and targets[0].isdecimal():
        report = look_at(jobs.job_of(int(targets[0]), jobs.read_processes()))
        if not any(rank.threads for rank in report.ranks):
            first = report.ranks[0]
            raise Error(f"No rank could be read. Process {first.pid}: {first.problem}")
        _print_reports([report], as_json)
    else:
        _print_reports(merge_files(list(map(Path, targets))), as_json)


def _print_jobs(jobs: list["Job"], as_json: bool) -> None:
    if not as_json:
        typer.echo(f"{'PID':<8} {'RANKS HERE':<24} COMMAND")
    for job in jobs:
        if as_json:
            pids = {rank: process.pid for rank, process in sorted(job.ranks.items())}
            row = {"pid": job.pid, "command": job.command, "size": job.size, "pids": pids}
            typer.echo(json.dumps(row))
        else:
            ranks = ranks_text(job.ranks).partition(" ")[2]
            ranks += "" if job.size is None else f" of {job.size}"
            command = printable(shortened(job.command, 100).replace("\n", " "))
            typer.echo(f"{job.pid:<8} {ranks:<24} {command}")


def _print_reports(reports: list["Report"], as_json: bool) -> None:
    import msgspec

    from mpiscope.why.text import report_text

    for number, report in enumerate(reports):
        text = report_text(report)
        if as_json:
            more = {"verdict": report.verdict, "absent": report.absent, "text": text}
            typer.echo(json.dumps(msgspec.to_builtins(report) | more))
        else:
            typer.echo(f"\n{text}" if number else text)
