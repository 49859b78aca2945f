"""Run as a script: answer a query about MPI_T, so that the asker need not load MPI.

The query comes on standard input, and the answer is the last line of standard output.
"""

import ctypes
import json
import re
import sys
from typing import Any

import msgspec

from mpiscope import mpit
from mpiscope.collect.relay.mpit.catalog import catalog_rows
from mpiscope.collect.relay.mpit.policy import check_watchable
from mpiscope.launch.mpi.lone_process import open_library
from mpiscope.mpit import _cvars, _library, _vendors
from mpiscope.mpit._categories import member_indices
from mpiscope.mpit._values import spell
from mpiscope.probe import files
from mpiscope.probe.vendor_rules import DANGLING_IN_OPEN_MPI
from mpiscope.protocol.mpit_query import (
    BadVariable,
    CheckedVariables,
    CheckVariables,
    ListVariables,
    Query,
    VariableList,
    encode,
)


def _open(initialize: bool) -> _library.Library:
    library = open_library(initialize)
    library.use_registry(str(files.core_library(library.abi.name)))
    assert library.registry is not None
    library.registry.mpiscope_start_unwatched(ctypes.c_void_p(library.c._handle))
    return _library.library()


def _setting(library: _library.Library, name: str, value: Any) -> tuple[str, str]:
    """The environment variable and the text that give a cvar its value at launch."""
    if library.vendor == "Open MPI" and name in DANGLING_IN_OPEN_MPI:
        return _vendors.environment_names(library.vendor, name, None)[0], spell(value)
    variable = mpit.cvar(name)
    text = spell(value)
    # Open MPI calls one of its collectives' algorithms constant by mistake.
    if variable.scope == "constant" and not name.startswith("coll_tuned_"):
        raise mpit.ReadOnlyError(f"{name} is a constant, and so read-only.")
    has_unit = library.vendor == "Open MPI" and re.fullmatch(r"\d+[kKmMgG]|0x[\da-fA-F]+", text)
    if variable.datatype != "MPI_CHAR" and variable.binding == "none" and not has_unit:
        with variable.bind() as handle:
            text = spell(handle._parse(value))
    return _cvars.environment_names(variable)[0], text


def _check(library: _library.Library, query: CheckVariables) -> CheckedVariables:
    checked = CheckedVariables({}, [])
    for names in (query.cvars, query.pvars, query.events):
        for name in names:
            try:
                if names is query.cvars:
                    variable, text = _setting(library, name, query.cvars[name])
                    checked.environment[variable] = text
                elif names is query.pvars:
                    check_watchable(mpit.pvar(*name.split(":", 1)))
                else:
                    mpit.event(name)
            except mpit.UnknownNameError:
                if not query.allow_unknown:
                    raise
                checked.unknown.append(name)
    return checked


def _list(library: _library.Library, query: ListVariables) -> VariableList:
    cvars = mpit.cvars()
    values = {each.name: spell(each.read()) for each in cvars if each.binding == "none"}
    members = (
        (kind, index, category.name)
        for category in mpit.categories()
        for kind in ("cvar", "pvar", "event")
        for index in member_indices(library, category.index, f"{kind}s")
    )
    rows = catalog_rows([*cvars, *mpit.pvars(), *mpit.events()], members)
    for row in rows:
        row["value"] = values.get(row["name"]) if row["kind"] == "cvar" else None
    return VariableList(rows, hasattr(library.c, "MPI_Session_init"), query.initialize)


def main() -> None:
    query: Query = msgspec.convert(json.load(sys.stdin), Query)
    library = _open(query.initialize)
    answer: msgspec.Struct
    try:
        match query:
            case ListVariables():
                answer = _list(library, query)
            case CheckVariables():
                answer = _check(library, query)
    except mpit.Error as error:
        answer = BadVariable(str(error))
    if query.initialize:
        library.c.MPI_Finalize()
    print(f"\n{encode(answer)}")


if __name__ == "__main__":
    main()
