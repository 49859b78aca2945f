"""How each argument changes between a function's plain and large-count forms."""

import re

from mpiscope.probe.generator.standard import Function, Parameter

_INTEGERS = {"int": 4, "MPI_Fint": 4, "MPI_Count": 8, "MPI_Aint": 8, "MPI_Offset": 8}
_HANDLE = "MPI_(Comm|Datatype|Errhandler|File|Group|Info|Message|Op|Request|Session|Win)"


def _bare(parameter: Parameter) -> str:
    return parameter.type.removeprefix("const ")


def kind_of(parameter: Parameter) -> str:
    """The `enum argument_kind` by which a Python tool is shown this argument."""
    kind = _bare(parameter)
    if kind in _INTEGERS:
        return "ARGUMENT_INT" if _INTEGERS[kind] == 4 else "ARGUMENT_LONG"
    if re.fullmatch(_HANDLE, kind.removesuffix("*")):
        return "ARGUMENT_HANDLE_POINTER" if kind.endswith("*") else "ARGUMENT_HANDLE"
    return "ARGUMENT_TEXT" if parameter.type == "const char*" else "ARGUMENT_POINTER"


def _length(function: Function, parameter: Parameter) -> str:
    """The `enum width_change` of an array, which says how long it is."""
    base = function.base.lower()
    if base.startswith("type_"):
        return "WIDTH_BY_NDIMS" if "darray" in base else "WIDTH_BY_FIRST"
    if "reduce_scatter" in base:
        return "WIDTH_BY_LOCAL_SIZE"
    sends = parameter.name in ("sendcounts", "sdispls")
    if "neighbor" in base:
        return "WIDTH_BY_OUTDEGREE" if sends else "WIDTH_BY_INDEGREE"
    if "root" in function.names:
        return "WIDTH_BY_SIZE_AT_ROOT"
    return "WIDTH_BY_SIZE_UNLESS_IN_PLACE" if sends else "WIDTH_BY_SIZE"


def _change(function: Function, plain: Parameter, large: Parameter) -> str:
    narrow, wide = _bare(plain).rstrip("*"), _bare(large).rstrip("*")
    if narrow == wide or _INTEGERS.get(narrow) == 8:
        return "WIDTH_SAME"
    if narrow not in _INTEGERS:
        return "WIDTH_NEVER"
    if plain.is_array:
        return _length(function, plain)
    if not plain.type.endswith("*"):
        return "WIDTH_VALUE"
    return "WIDTH_IN_OUT" if plain.name == "position" else "WIDTH_OUT"


def changes(plain: Function, large: Function) -> list[str] | None:
    """An `enum width_change` for each argument, or None if no call can change its form."""
    if len(plain.parameters) != len(large.parameters):
        return None
    found = [_change(plain, *pair) for pair in zip(plain.parameters, large.parameters, strict=True)]
    return None if "WIDTH_NEVER" in found else found
