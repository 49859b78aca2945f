"""`mpiscope vars`."""

import fnmatch
import json
import re
from typing import Annotated, Any

import typer

from mpiscope.cli import options
from mpiscope.cli.terminal import say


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
    from mpiscope.launch.mpi.variables import SurveyError, survey
    from mpiscope.mpit._errors import unknown_name

    found = find_mpi(mpi)
    try:
        rows = survey(found, {}, initialize=True)["rows"]
    except SurveyError:
        rows = survey(found, {}, initialize=False)["rows"]
        say("MPI_Init fails here, so some of the library's pvars and events are missing.")
    rows.sort(key=lambda row: (row["kind"], row["name"].lower()))
    matches = [row for row in rows if pattern is None or _matches(row, pattern.lower())]
    if as_json:
        typer.echo(json.dumps(matches, indent=1))
    elif matches:
        typer.echo("\n".join(map(_entry, matches)))
    else:
        names = (row["name"] for row in rows)
        raise unknown_name(
            "variable or event", str(pattern), names, "Leave out the pattern to list all."
        )


def _matches(row: dict[str, Any], pattern: str) -> bool:
    if re.search(r"[*?]", pattern):
        return fnmatch.fnmatchcase(row["name"].lower(), pattern)
    return pattern in f"{row['name']}\n{row['description']}".lower()


def _entry(row: dict[str, Any]) -> str:
    value = "" if row["value"] is None else f" = {row['value']}"
    bound = None if row["binding"] == "none" else f"bound to a {row['binding']}"
    facts = (row["var_class"], row["datatype"], row["scope"], bound, f"from {row['provider']}")
    lines = [f"{row['kind']} {row['name']}{value}", "; ".join(fact for fact in facts if fact)]
    if row["choices"] and row["datatype"] != "MPI_C_BOOL":
        lines.append(f"choices: {', '.join(row['choices'])}")
    return "\n    ".join([*lines, *row["description"].splitlines()])
