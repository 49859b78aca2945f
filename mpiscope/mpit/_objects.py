"""What handles share: the MPI object that one is bound to, and being freed."""

from abc import ABC, abstractmethod
from ctypes import byref, c_void_p
from typing import Any, Protocol, Self

from mpiscope.mpit._errors import InvalidHandleError, InvalidValueError
from mpiscope.mpit._library import Library


class MpiObject(Protocol):
    """An object of mpi4py, such as a communicator."""

    @property
    def handle(self) -> int: ...


class Freeable(ABC):
    # None once it has been freed.
    _handle: c_void_p | None
    _what: str

    def _live(self) -> c_void_p:
        if self._handle is None:
            raise InvalidHandleError(f"This {self._what} has been freed.")
        return self._handle

    @abstractmethod
    def free(self) -> None:
        """Frees it, as the end of a `with` block does."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()


class BoundObject:
    """The MPI object that a handle is bound to, if any.

    It is checked, since libraries crash on an object of the wrong kind or one that has been freed.
    """

    def __init__(self, library: Library, name: str, binding: str, target: MpiObject | None) -> None:
        self._library, self._name, self._target = library, name, target
        self.argument: Any = None
        if binding == "none":
            if target is not None:
                raise InvalidValueError(f"{name} is bound to no object, so pass none.")
            return
        kinds = {kind.__name__.lower() for kind in type(target).__mro__}
        if not target or binding not in kinds:
            given = "a null handle" if binding in kinds else repr(target)
            raise InvalidValueError(
                f"{name} is bound to an MPI.{binding.capitalize()}, so pass one, not {given}."
            )
        self._handle = target.handle
        if self._handle == library.handles["MPI_COMM_WORLD"] and not library.initialized():
            raise InvalidValueError(f"{name} cannot be bound to MPI_COMM_WORLD before MPI_Init.")
        self.check()
        # MPICH keeps the address, not the handle.
        self._storage = library.abi.handle(self._handle)
        self.argument = byref(self._storage)

    def check(self) -> None:
        if self._target is None:
            return
        if self._target.handle != self._handle:
            raise InvalidHandleError(f"The object that {self._name} is bound to has been freed.")
        if self._library.finalized():
            raise InvalidHandleError(f"{self._name} is bound to an object, and MPI is finalized.")
