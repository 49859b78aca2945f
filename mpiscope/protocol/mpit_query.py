"""Questions about MPI_T that are put to a process of its own before any rank starts."""

import json
from typing import Any

from msgspec import Struct, structs


class ListVariables(Struct, tag=True):
    """Describe every cvar, pvar and event. Most pvars and events exist only after MPI_Init."""

    initialize: bool


class CheckVariables(Struct, tag=True):
    """Check values of cvars, and names of pvars (NAME or NAME:CLASS) and of events."""

    initialize: bool
    # True if a tool may add variables, so that an unknown name is no error.
    allow_unknown: bool
    cvars: dict[str, Any] = {}
    pvars: list[str] = []
    events: list[str] = []


class VariableList(Struct, tag=True):
    # Rows of the catalog table, each with its `value` if it is a cvar that has one.
    rows: list[dict[str, Any]]
    has_sessions: bool
    initialized: bool


class CheckedVariables(Struct, tag=True):
    # Gives the known cvars their values at launch.
    environment: dict[str, str]
    unknown: list[str]


class BadVariable(Struct, tag=True):
    message: str


Query = ListVariables | CheckVariables


def encode(message: Struct) -> str:
    """One line of JSON. msgspec's own refuses NumPy's floats, and text that is not UTF-8."""
    return json.dumps({"type": type(message).__name__, **structs.asdict(message)})
