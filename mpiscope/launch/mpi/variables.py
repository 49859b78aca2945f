"""Listing the variables of an MPI, and checking those that a run starts with before it does."""

import fnmatch
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from mpiscope._errors import Error
from mpiscope._log import hint, survive
from mpiscope._processes import capture
from mpiscope.launch.mpi.library import Mpi
from mpiscope.protocol.mpit_query import (
    BadVariable,
    CheckedVariables,
    CheckVariables,
    ListVariables,
    Query,
    VariableList,
    encode,
)

_TOOLS_WITHOUT_VARIABLES = ("delay", "sync_sends", "expose_mpit", "logger")
_QUERY_S = 60
# Open MPI 4 would start a daemon for a lone process.
_NO_DAEMON = {"OMPI_MCA_ess_singleton_isolated": "1"}
_Reply = TypeVar("_Reply", VariableList, CheckedVariables)


class MpiStartError(Error):
    """MPI would not run in a process of its own, as on some login nodes."""


def _ask(mpi: Mpi, query: Query, reply: type[_Reply], environment: Mapping[str, str]) -> _Reply:
    alone = _NO_DAEMON if mpi.version[0] < 5 else {}
    command = [sys.executable, "-P", "-m", "mpiscope.launch.mpi.mpit_query"]
    text = encode(query)
    child = capture(command, {**mpi.environment, **alone, **environment}, _QUERY_S, text)
    lines = [line for line in child.stdout.splitlines() if line.startswith('{"type"')]
    if not lines:
        said = child.stderr.strip()
        raise MpiStartError(f"{mpi} does not start on this node. It said: {said}\n{hint()}")
    answer: _Reply | BadVariable = msgspec.convert(json.loads(lines[-1]), reply | BadVariable)
    if isinstance(answer, BadVariable):
        raise Error(answer.message)
    return answer


def starts_alone(environment: Mapping[str, str]) -> bool:
    """Whether MPI_Init succeeds in a process of its own, with these further variables."""
    command = [sys.executable, "-P", "-m", "mpiscope.launch.mpi.lone_process"]
    return capture(command, {**_NO_DAEMON, **environment}, _QUERY_S).returncode == 0


def list_variables(mpi: Mpi) -> VariableList:
    """All cvars, pvars and events or, where MPI_Init fails, those that exist before it."""

    def ask(initialize: bool) -> VariableList:
        return _ask(mpi, ListVariables(initialize), VariableList, {})

    with survive("listing variables after MPI_Init", MpiStartError):
        listed = ask(initialize=True)
        if mpi.vendor == "Open MPI" and mpi.version[0] < 5:
            # A lone process closes the transport for shared memory, and its cvars go with it.
            early = ask(initialize=False).rows
            listed.rows.extend(row for row in early if row["name"].startswith("btl_vader_"))
        return listed
    return ask(initialize=False)


def matches(row: Mapping[str, Any], pattern: str) -> bool:
    """Whether a variable's name fits a pattern with * or ?, or its text holds one without."""
    if re.search(r"[*?]", pattern):
        return fnmatch.fnmatchcase(row["name"].lower(), pattern.lower())
    return pattern.lower() in f"{row['name']}\n{row['description']}".lower()


def _may_add_variables(tools: Sequence[object]) -> bool:
    known = all(str(tool).partition(":")[0] in _TOOLS_WITHOUT_VARIABLES for tool in tools)
    return not known or any(os.environ.get(name) for name in ("MPISCOPE_TOOLS", "MPI_TOOL_INIT"))


def cvar_environment(
    mpi: Mpi, cvars: Mapping[str, object], tools: Sequence[object] = ()
) -> dict[str, str]:
    """The environment that sets `cvars`. Names that only a tool can know are left to the ranks."""
    if not isinstance(cvars, Mapping):
        raise Error(f"cvars must be a dict of names and values, not {cvars!r}.")
    for name, value in cvars.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w+", name, re.ASCII):
            raise Error(f"{name!r} is not the name of a cvar: use letters, digits and underscores.")
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise Error(f"The value of cvar {name} must be a number or text, not {value!r}.")
    if not cvars:
        return {}
    query = CheckVariables(False, _may_add_variables(tools), cvars=dict(cvars))
    checked = _ask(mpi, query, CheckedVariables, {})
    environment = checked.environment
    if checked.unknown:
        environment["MPISCOPE_UNCHECKED_CVARS"] = ",".join(checked.unknown)
    for name in checked.unknown:
        value = cvars[name]
        environment[f"MPISCOPE_CVAR_{name}"] = str(int(value) if isinstance(value, bool) else value)
    return environment


def watch_environment(
    mpi: Mpi,
    environment: Mapping[str, str],
    pvars: Sequence[str],
    events: Sequence[str],
    tools: Sequence[object],
) -> dict[str, str]:
    """The environment that has ranks watch pvars (NAME or NAME:CLASS) and subscribe to events."""
    if not pvars and not events:
        return {}
    query = CheckVariables(True, _may_add_variables(tools), pvars=[*pvars], events=[*events])
    # Where MPI does not start alone, the ranks check the names themselves.
    with survive("checking the names of pvars and events", MpiStartError):
        _ask(mpi, query, CheckedVariables, environment)
    return {"MPISCOPE_WATCH": ",".join(pvars), "MPISCOPE_SUBSCRIBE": ",".join(events)}
