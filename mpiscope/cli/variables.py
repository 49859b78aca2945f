"""`mpiscope vars`."""

import json
from typing import Annotated, Any

import typer

from mpiscope._log import say
from mpiscope.cli import options


def variables(
    pattern: Annotated[
        str | None,
        typer.Argument(
            metavar="PATTERN",
            help="Text in a name or a description, or a name with * and ? in it. Any case.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    mpi: options.Mpi = None,
) -> None:
    """List the MPI's control variables, performance variables and events, and mpiscope's."""
    from mpiscope.launch.mpi.library import find_mpi
    from mpiscope.launch.mpi.variables import list_variables, matches
    from mpiscope.mpit._errors import unknown_name

    listed = list_variables(find_mpi(mpi))
    if not listed.initialized:
        say("MPI_Init fails here, so some of the library's pvars and events are missing.")
    rows = sorted(listed.rows, key=lambda row: (row["kind"], row["name"].lower()))
    shown = [row for row in rows if pattern is None or matches(row, pattern)]
    if as_json:
        typer.echo(json.dumps(shown, indent=1))
    elif shown:
        typer.echo("\n".join(map(_entry, shown)))
    else:
        names = (row["name"] for row in rows)
        raise unknown_name(
            "variable or event", str(pattern), names, "Leave out the pattern to list all."
        )


def _entry(row: dict[str, Any]) -> str:
    value = "" if row["value"] is None else f" = {row['value']}"
    bound = None if row["binding"] == "none" else f"bound to a {row['binding']}"
    facts = (row["var_class"], row["datatype"], row["scope"], bound, f"from {row['provider']}")
    lines = [f"{row['kind']} {row['name']}{value}", "; ".join(fact for fact in facts if fact)]
    if row["choices"] and row["datatype"] != "MPI_C_BOOL":
        lines.append(f"choices: {', '.join(row['choices'])}")
    return "\n    ".join([*lines, *row["description"].splitlines()])
