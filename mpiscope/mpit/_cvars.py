"""Control variables."""

from collections.abc import Mapping
from ctypes import CDLL, byref, c_int, c_void_p
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from mpiscope.mpit import _abi, _vendors
from mpiscope.mpit._errors import ReadOnlyError, UnknownNameError
from mpiscope.mpit._library import DESCRIPTION_BYTES, NAME_BYTES, Library, StringOut, library
from mpiscope.mpit._objects import BoundObject, Freeable, MpiObject
from mpiscope.mpit._values import Codec, Value, read_enum
from mpiscope.probe.vendor_rules import DANGLING_IN_OPEN_MPI, UNLOADABLE_IN_OPEN_MPI

# Open MPI copies a string whatever length it has reported. Linux passes none longer than this in
# the environment.
_STRING_BYTES = 1 << 17


@dataclass(frozen=True)
class Cvar:
    """A control variable.

    - `name`, `description`, `index`, `verbosity`: as MPI_T lists it.
    - `datatype`: the name of its MPI datatype, such as "MPI_INT".
    - `scope`: who may write it, and how: "constant", "readonly", "local", "group", "group_eq",
      "all" or "all_eq".
    - `binding`: the kind of MPI object to give as `target`, such as "comm", or "none".
    - `choices`: an enumeration's numbers by name. It then reads as a name, and takes either.
    - `provider`: the library's vendor, or the tool that added it.
    """

    name: str
    index: int = field(repr=False)
    datatype: str
    scope: str
    binding: str = field(repr=False)
    verbosity: str = field(repr=False)
    choices: Mapping[str, int] = field(repr=False, hash=False)
    provider: str
    description: str = field(repr=False)

    @property
    def writable(self) -> bool:
        """Whether its scope allows writing while the program runs."""
        return self.scope not in ("constant", "readonly")

    def bind(self, target: MpiObject | None = None) -> "CvarHandle":
        """Returns a handle, for reading or writing it many times."""
        return CvarHandle(self, target)

    def read(self, target: MpiObject | None = None) -> Value:
        """Returns its value in this process: a tuple, if it has several elements."""
        with self.bind(target) as handle:
            return handle.read()

    def write(self, value: object, target: MpiObject | None = None) -> Value:
        """Checks `value`, writes it in this process, and returns what is then read."""
        with self.bind(target) as handle:
            return handle.write(value)


class CvarHandle(Freeable):
    """A handle of the control variable `variable`, whose value has `count` elements.

    `Cvar.bind` makes one. It is a context manager, which frees it.
    """

    def __init__(self, variable: Cvar, target: MpiObject | None) -> None:
        self.variable = variable
        self._library = library()
        self._bound = BoundObject(self._library, variable.name, variable.binding, target)
        self._codec = codec_of(variable, for_writing=True)
        handle, count = c_void_p(), c_int()
        self._call(
            "handle_alloc", variable.index, self._bound.argument, byref(handle), byref(count)
        )
        self._handle, self._what = handle, f"handle of {variable.name}"
        self.count = count.value

    def _call(self, name: str, *args: object) -> None:
        self._library.call(f"cvar_{name}", *args, on=self.variable.name)

    def _live(self) -> c_void_p:
        handle = super()._live()
        self._bound.check()
        return handle

    def read(self) -> Value:
        """Returns the value in this process: a tuple, if it has several elements."""
        is_text = self.variable.datatype == "MPI_CHAR"
        buffer = self._codec.buffer(max(self.count, _STRING_BYTES) if is_text else self.count)
        self._call("read", self._live(), buffer)
        return self._codec.decode(buffer, self.count)

    def _parse(self, value: object) -> Value:
        """`value` as `read` would return it, if its type, range and length suit the variable."""
        return self._codec.decode(self._codec.encode(value, self.count), self.count)

    def write(self, value: object) -> Value:
        """Checks `value`, writes it in this process, and returns what is then read."""
        check_writable(self.variable)
        self._call("write", self._live(), self._codec.encode(value, self.count))
        return self.read()

    def free(self) -> None:
        """Frees the handle. A second call does nothing."""
        handle, self._handle = self._handle, None
        if handle is not None:
            self._call("handle_free", byref(handle))


def codec_of(variable: Cvar, for_writing: bool = False) -> Codec:
    """Only a write needs to know whether the variable is a switch, which takes a search to tell."""
    name, choices = variable.name, variable.choices
    is_switch = for_writing and _vendors.is_switch(name, variable.description, choices)
    style = _vendors.choice_style(name, variable.datatype, choices)
    return Codec(name, variable.datatype, choices, style, is_switch)


def environment_names(variable: Cvar) -> tuple[str, ...]:
    return _vendors.environment_names(variable.provider, variable.name, variable.description)


def check_writable(variable: Cvar) -> None:
    if not variable.writable:
        hint = "; it can be set at launch only" if variable.scope == "readonly" else ""
        kind = "read-only" if hint else "a constant, and so read-only"
        raise ReadOnlyError(f"{variable.name} is {kind}{hint}.")


def _has_lost_storage(library: Library, name: str) -> bool:
    for pattern, symbol in UNLOADABLE_IN_OPEN_MPI.items():
        if fnmatchcase(name, pattern):
            # Components are built into the library, or else loaded for all to see.
            return not any(hasattr(each, symbol) for each in (library.c, CDLL(None)))
    return name in DANGLING_IN_OPEN_MPI


def describe(library: Library, index: int) -> Cvar:
    name, description = StringOut(NAME_BYTES), StringOut(DESCRIPTION_BYTES)
    verbosity, binding, scope, enum = c_int(), c_int(), c_int(), c_void_p()
    abi = library.abi
    datatype = abi.handle()
    library.call(
        "cvar_get_info",
        *(index, *name.args, byref(verbosity), byref(datatype), byref(enum), *description.args),
        *(byref(binding), byref(scope)),
    )
    type_name = library.datatype(datatype.value)
    tool = library.added_by("cvar", index)
    provider = tool or library.vendor
    choices = read_enum(library, enum) or _vendors.described_choices(
        provider, type_name, str(description)
    )
    variable = Cvar(
        name=str(name),
        index=index,
        datatype=type_name,
        scope=_abi.named(_abi.SCOPES, abi.first_scope, scope.value),
        binding=_abi.named(_abi.BINDINGS, abi.first_binding, binding.value),
        verbosity=abi.verbosity(verbosity.value),
        choices=choices,
        provider=provider,
        description=str(description),
    )
    if variable.provider == "Open MPI" and variable.binding == "none":
        if _has_lost_storage(library, variable.name):
            raise UnknownNameError(f"Open MPI no longer holds the value of {variable.name}.")
        # The synonym of a variable that has gone is still described, and fails only when read.
        variable.read()
    return variable


def cvars() -> list[Cvar]:
    """Lists the control variables."""
    return library().listed("cvar", describe)


def cvar(name: str) -> Cvar:
    """Returns the control variable with this name, or raises `UnknownNameError`."""
    return library().find("cvar", name, describe)
