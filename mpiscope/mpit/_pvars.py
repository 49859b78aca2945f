"""Performance variables and their sessions."""

import warnings
from collections.abc import Mapping
from ctypes import byref, c_int, c_void_p
from dataclasses import dataclass, field

from mpiscope.mpit import _abi, _vendors
from mpiscope.mpit._errors import (
    InvalidHandleError,
    InvalidValueError,
    NotSupportedError,
    ReadOnlyError,
    UnknownNameError,
    UnsafeError,
    UnsafeWarning,
    unknown_name,
)
from mpiscope.mpit._library import DESCRIPTION_BYTES, NAME_BYTES, Library, StringOut, library
from mpiscope.mpit._objects import BoundObject, Freeable, MpiObject
from mpiscope.mpit._values import Codec, Value, read_enum


@dataclass(frozen=True)
class Pvar:
    """A performance variable. It is read through a `PvarSession`.

    - `name`, `description`, `index`, `verbosity`: as MPI_T lists it.
    - `var_class`: its class, such as "counter", "level" or "timer".
    - `datatype`: the name of its MPI datatype, such as "MPI_DOUBLE".
    - `binding`: the kind of MPI object to give as `target`, such as "comm", or "none".
    - `readonly`: it cannot be written or reset.
    - `continuous`: it cannot be started or stopped.
    - `atomic`: it can be read and reset in one step.
    - `safe`: a handle is known not to crash or disturb others. If not, binding needs `force`.
    - `choices`: an enumeration's numbers by name.
    - `provider`: the library's vendor, or the tool that added it.
    """

    name: str
    index: int = field(repr=False)
    var_class: str
    datatype: str
    binding: str
    verbosity: str = field(repr=False)
    readonly: bool = field(repr=False)
    continuous: bool = field(repr=False)
    atomic: bool = field(repr=False)
    safe: bool = field(repr=False)
    choices: Mapping[str, int] = field(repr=False, hash=False)
    provider: str
    description: str = field(repr=False)


class PvarSession(Freeable):
    """A set of handles, which start, stop and reset apart from those of other sessions.

    It is a context manager, which frees it.
    """

    def __init__(self) -> None:
        self._library = library()
        self._handles: list[PvarHandle] = []
        self._handle, self._what = c_void_p(), "pvar session"
        self._library.call("pvar_session_create", byref(self._handle))

    def bind(
        self, variable: Pvar | str, target: MpiObject | None = None, *, force: bool = False
    ) -> "PvarHandle":
        """Returns a handle for a variable, which is stopped at first unless it is continuous.

        `target` is the MPI object that it is bound to. `force` tries one that is not `safe`.
        """
        if not isinstance(variable, Pvar):
            variable = pvar(variable)
        if not variable.safe:
            risk = (
                f"{variable.name} is not known to be safe: a handle for it may crash the process "
                "or reset other counters."
            )
            if not force:
                raise UnsafeError(f"{risk} Pass force=True to try it.")
            warnings.warn(risk, UnsafeWarning, stacklevel=2)
        return PvarHandle(self, variable, target)

    def start(self) -> None:
        """Starts every handle that can be started."""
        for handle in self._handles:
            handle.start()

    def stop(self) -> None:
        """Stops every handle that can be stopped."""
        for handle in self._handles:
            if not handle.variable.continuous:
                handle.stop()

    def reset(self) -> None:
        """Resets every handle that can be reset."""
        for handle in self._handles:
            if not handle.variable.readonly:
                handle.reset()

    def free(self) -> None:
        """Frees the session and its handles. A second call does nothing."""
        if self._handle is None:
            return
        for handle in list(self._handles):
            handle.free()
        session, self._handle = self._handle, None
        self._library.call("pvar_session_free", byref(session))


class PvarHandle(Freeable):
    """A handle of the performance variable `variable`, whose value has `count` elements.

    `PvarSession.bind` makes one. It is a context manager, which frees it.
    """

    def __init__(self, session: PvarSession, variable: Pvar, target: MpiObject | None) -> None:
        self.variable = variable
        self._session, self._library = session, session._library
        self._bound = BoundObject(self._library, variable.name, variable.binding, target)
        self._codec = Codec(variable.name, variable.datatype, variable.choices, "open")
        self._running = variable.continuous
        self._stopped_at: Value | None = None
        self._check_library()
        handle, count = c_void_p(), c_int()
        self._library.call(
            "pvar_handle_alloc",
            *(session._live(), variable.index, self._bound.argument, byref(handle), byref(count)),
            on=variable.name,
        )
        self._handle, self._what = handle, f"handle of {variable.name}"
        self.count = count.value
        session._handles.append(self)

    def _check_library(self) -> None:
        if self.variable.provider == "Open MPI" and self._library.finalized():
            raise InvalidHandleError(f"Open MPI gave up {self.variable.name} in MPI_Finalize.")

    def _call(self, name: str, *args: object) -> None:
        handle = self._live()
        self._bound.check()
        self._check_library()
        session = self._session._live()
        self._library.call(f"pvar_{name}", session, handle, *args, on=self.variable.name)

    def start(self) -> None:
        """Starts counting. Does nothing if it is counting already."""
        if not self._running:
            self._call("start")
            self._running = True
        self._stopped_at = None

    def stop(self) -> None:
        """Stops counting. Reads give the same value until it is started again."""
        variable = self.variable
        if variable.continuous:
            raise NotSupportedError(f"{variable.name} is continuous, so it cannot be stopped.")
        if not self._running:
            return
        if _vendors.stop_affects_all_handles(variable.provider, variable.name):
            self._stopped_at = self.read()
        else:
            self._call("stop")
            self._running = False

    def read(self) -> Value:
        """Returns the value: a tuple, unless `count` is 1."""
        buffer = self._codec.buffer(self.count)
        self._call("read", buffer)
        return (
            self._codec.decode(buffer, self.count) if self._stopped_at is None else self._stopped_at
        )

    def _check_writable(self) -> None:
        if self.variable.readonly:
            raise ReadOnlyError(f"{self.variable.name} is read-only: subtract an earlier reading.")

    def write(self, value: object) -> None:
        """Sets the value. Raises `ReadOnlyError` if the variable is `readonly`."""
        self._check_writable()
        self._call("write", self._codec.encode(value, self.count))

    def reset(self) -> None:
        """Sets the value to its initial one. Raises `ReadOnlyError` if it is `readonly`."""
        self._check_writable()
        self._call("reset")

    def read_and_reset(self) -> Value:
        """Returns the value and resets it, in one step if the variable is `atomic`."""
        self._check_writable()
        if not self.variable.atomic or self.variable.provider == "Open MPI":
            value = self.read()
            self.reset()
            return value
        buffer = self._codec.buffer(self.count)
        self._call("readreset", buffer)
        return self._codec.decode(buffer, self.count)

    def free(self) -> None:
        """Frees the handle. A second call does nothing."""
        handle, self._handle = self._handle, None
        if handle is None:
            return
        self._session._handles.remove(self)
        # Open MPI has freed the variable with its component, and would walk that memory.
        if self.variable.provider != "Open MPI" or not self._library.finalized():
            self._library.call("pvar_handle_free", self._session._live(), byref(handle))


def describe(library: Library, index: int) -> Pvar:
    name, description = StringOut(NAME_BYTES), StringOut(DESCRIPTION_BYTES)
    verbosity, var_class, bind, readonly, continuous, atomic = (c_int() for _ in range(6))
    abi, enum = library.abi, c_void_p()
    datatype = abi.handle()
    library.call(
        "pvar_get_info",
        *(index, *name.args, byref(verbosity), byref(var_class), byref(datatype), byref(enum)),
        *(*description.args, byref(bind), byref(readonly), byref(continuous), byref(atomic)),
    )
    tool = library.added_by("pvar", index)
    binding = _abi.named(_abi.BINDINGS, abi.first_binding, bind.value)
    return Pvar(
        name=str(name),
        index=index,
        var_class=_abi.named(_abi.CLASSES, abi.first_class, var_class.value),
        datatype=library.datatype(datatype.value),
        binding=binding,
        verbosity=abi.verbosity(verbosity.value),
        readonly=bool(readonly),
        continuous=bool(continuous),
        atomic=bool(atomic),
        safe=_vendors.is_safe(tool or library.vendor, str(name), binding),
        choices=read_enum(library, enum),
        provider=tool or library.vendor,
        description=str(description),
    )


def pvars() -> list[Pvar]:
    """Lists the performance variables."""
    return library().listed("pvar", describe)


def pvar(name: str, var_class: str | None = None) -> Pvar:
    """Returns the performance variable with this name, or raises `UnknownNameError`.

    `var_class` chooses among variables of different classes that share the name.
    """
    if not isinstance(name, str):
        raise TypeError(f"The name of a pvar is a string, not {name!r}.")
    return choose(pvars(), name, var_class)


def choose(everything: list[Pvar], name: str, var_class: str | None) -> Pvar:
    named = [variable for variable in everything if variable.name == name]
    if not named:
        raise unknown_name("pvar", name, (variable.name for variable in everything))
    classes = " and ".join(variable.var_class for variable in named)
    if var_class is not None:
        named = [variable for variable in named if variable.var_class == str(var_class).lower()]
    if not named:
        raise UnknownNameError(f"{name} has the class {classes}, not {var_class!r}.")
    if len(named) > 1:
        raise InvalidValueError(f"{name} has the classes {classes}. Choose one with var_class.")
    return named[0]
