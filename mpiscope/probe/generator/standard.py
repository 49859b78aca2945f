"""The standard's C functions, read from pympistandard."""

import zlib
from dataclasses import dataclass
from typing import Any

import pympistandard  # type: ignore[import-untyped]


@dataclass(frozen=True)
class Parameter:
    name: str
    # With arrays written as pointers, so that it can be used in a cast.
    type: str
    declaration: str
    is_array: bool


@dataclass(frozen=True)
class Function:
    """One C symbol. `name` has no MPI_ prefix, and `base` has no _c suffix either."""

    name: str
    base: str
    returns: str
    parameters: tuple[Parameter, ...]

    @property
    def key(self) -> int:
        """The value of MS_name in the tool header. A hash, so new functions do not change it."""
        return zlib.crc32(f"MPI_{self.name}".encode()) >> 1

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    def name_or_null(self, argument: str) -> str:
        """A C argument such as `flag` or `&root`, or NULL if the function has no such parameter."""
        return argument if argument.removeprefix("&") in self.names else "NULL"


def _parameter(source: Any) -> Parameter:
    kind = f"{'const ' if source.constant else ''}{source.type}"
    array = source.array or ""
    if array == "[][3]":
        return Parameter(source.name, "int(*)[3]", str(source), True)
    if array:
        return Parameter(source.name, f"{kind}*", str(source), True)
    return Parameter(source.name, kind, f"{kind} {source.name}", False)


def _function(form: Any, base: str) -> Function:
    parameters = [_parameter(each) for each in form.parameters if each.kind.name != "VARARGS"]
    if base == "Info_create_env":
        # The machine-readable standard has lost a star here.
        parameters[1] = Parameter("argv", "char**", "char* argv[]", True)
    return Function(form.name.removeprefix("MPI_"), base, form.return_type, tuple(parameters))


def functions() -> list[Function]:
    """Every C function, each large-count form right after its plain one."""
    pympistandard.use_api_version(1, force_bundled=True)
    found = []
    for procedure in pympistandard.all_iso_c_procedures():
        plain = procedure.express.iso_c
        base = plain.name.removeprefix("MPI_")
        found.append(_function(plain, base))
        if procedure.has_embiggenment():
            found.append(_function(procedure.express.embiggen.iso_c, base))
    return found
