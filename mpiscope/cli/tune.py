"""`mpiscope tune`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.cli import options
from mpiscope.cli.run import assignment
from mpiscope.cli.terminal import interrupt_on_termination

if TYPE_CHECKING:
    from mpiscope.protocol.tuning import TuningState


def tune(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND", help="After `--`: what each rank runs, or a launch line."
        ),
    ],
    ranks: options.Ranks = None,
    tried: Annotated[
        list[str] | None,
        typer.Option(
            "--try",
            metavar="NAME=A,B,C",
            help="Try these values instead of the tuner's own. NAME alone means all its choices. "
            "Repeatable.",
        ),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="S", help="The most time to take. 300 by default.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Keep a recording of the trials here."),
    ] = None,
    cvar: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A starting setting. Repeatable."),
    ] = None,
    tool: options.Tools = None,
    launcher: options.Launcher = None,
    mpi: options.Mpi = None,
    hub_address: options.HubAddress = None,
) -> None:
    """Run a program many times, to find the control variables that make it fastest."""
    from mpiscope.analysis.tuning import as_text, trial_text, trials_table
    from mpiscope.control.tuning import tuner
    from mpiscope.control.tuning.program import Program

    def show_progress(state: "TuningState") -> None:
        if state.verdict is None and state.trials:
            say(trial_text(state))
        elif state.verdict is None:
            say(
                f"Tuning will run {state.subject} many times, for up to {state.budget_s:,g} s. "
                "It gets no input, and its output is discarded."
            )

    seconds = tuner.check_seconds(tuner.DEFAULT_SECONDS if seconds is None else seconds)
    named, cvars = _values(tried or []) or None, dict(map(assignment, cvar or ()))
    interrupt_on_termination()
    program = Program(
        command, ranks, named, cvars=cvars, tools=tool or (), mpi=mpi, launcher=launcher
    )
    state = program.tune(seconds, show_progress, output, hub_address)
    if as_json:
        keys = "cvars", "speedup", "interval", "verdict", "notes", "exports", "elapsed_s"
        result = {key: getattr(state, key) for key in keys}
        print(json.dumps(result | {"trials": trials_table(state).to_dicts()}, indent=2))
    else:
        typer.echo(as_text(state))


def _values(tried: list[str]) -> dict[str, list[str] | None]:
    named: dict[str, list[str] | None] = {}
    for text in tried:
        name, equals, values = text.partition("=")
        if not name or (equals and not values) or name in named:
            raise Error(f"--try takes NAME=A,B,C or NAME, once for each cvar, not {text!r}.")
        named[name] = values.split(",") if equals else None
    return named
