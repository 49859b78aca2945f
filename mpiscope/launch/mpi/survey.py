"""Run as a script: answer questions about MPI_T in a process of its own, before any rank starts.

The request comes as JSON on standard input, and the answer is the last line of standard output.
"""

import ctypes
import json
import re
import sys
from typing import Any

from mpiscope import mpit
from mpiscope.mpit import _library, _vendors
from mpiscope.mpit._values import spell
from mpiscope.probe import files
from mpiscope.rank import catalog
from mpiscope.rank.pvars import check_watchable


def _open(initialize: bool) -> _library.Library:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    library = _library.load(MPI.__file__)
    library.use_registry(str(files.core_library(library.abi.name)))
    assert library.registry is not None
    library.registry.mpiscope_survey(ctypes.c_void_p(library.c._handle))
    if initialize:
        # Most pvars and events come into being only now.
        MPI.Init_thread()
    return _library.library()


def _setting(library: _library.Library, name: str, value: Any) -> tuple[str, str]:
    """The environment variable and the text that give a cvar its value at launch."""
    if library.vendor == "Open MPI" and name in _vendors.DANGLING_IN_OPEN_MPI:
        return _vendors.environment_names(library.vendor, name)[0], spell(value)
    variable = mpit.cvar(name)
    text = spell(value)
    # Open MPI calls one of its collectives' algorithms constant by mistake.
    if variable.scope == "constant" and not name.startswith("coll_tuned_"):
        raise mpit.ReadOnlyError(f"{name} is a constant, and so read-only.")
    has_unit = library.vendor == "Open MPI" and re.fullmatch(r"\d+[kKmMgG]|0x[\da-fA-F]+", text)
    if variable.datatype != "MPI_CHAR" and variable.binding == "none" and not has_unit:
        with variable.bind() as handle:
            text = spell(handle._parse(value))
    return _vendors.environment_names(variable.provider, name)[0], text


def _check(library: _library.Library, request: dict[str, Any]) -> dict[str, Any]:
    environment, unknown = {}, []
    for kind, name in request["names"]:
        try:
            if kind == "cvar":
                variable, text = _setting(library, name, request["cvars"][name])
                environment[variable] = text
            elif kind == "pvar":
                check_watchable(mpit.pvar(*name.split(":", 1)))
            else:
                mpit.event(name)
        except mpit.UnknownNameError:
            if not request["lenient"]:
                raise
            unknown.append(name)
    return {"environment": environment, "unknown": unknown}


def _listing(library: _library.Library) -> list[dict[str, Any]]:
    cvars = mpit.cvars()
    values = {each.name: spell(each.read()) for each in cvars if each.binding == "none"}
    rows = catalog.rows(library, [*cvars, *mpit.pvars(), *mpit.events()])
    for row in rows:
        row["value"] = values.get(row["name"]) if row["kind"] == "cvar" else None
    return rows


def main() -> None:
    request = json.load(sys.stdin)
    library = _open(request["initialize"])
    answer: dict[str, Any]
    try:
        answer = _check(library, request) if "names" in request else {"rows": _listing(library)}
    except mpit.Error as error:
        answer = {"error": str(error)}
    answer["sessions"] = hasattr(library.c, "MPI_Session_init")
    if request["initialize"]:
        library.c.MPI_Finalize()
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main()
