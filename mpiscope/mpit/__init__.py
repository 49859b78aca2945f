"""The MPI tool information interface (MPI_T) for Python, in any mpi4py program.

MPI_T is initialized on first use, at MPI's own thread level, and stays so until Python exits, so
that its other users in the process keep their handles. In a watched process, the variables and
events that tools have added are listed beside the library's.
"""

from mpiscope.mpit._categories import Category, categories, category
from mpiscope.mpit._cvars import Cvar, CvarHandle, cvar, cvars
from mpiscope.mpit._errors import (
    DropWarning,
    Error,
    InvalidHandleError,
    InvalidValueError,
    NotNowError,
    NotSupportedError,
    ReadOnlyError,
    UnknownNameError,
    UnsafeError,
    UnsafeWarning,
)
from mpiscope.mpit._events import Event, Occurrence, Registration, Source, event, events, sources
from mpiscope.mpit._pvars import Pvar, PvarHandle, PvarSession, pvar, pvars
from mpiscope.mpit._safety import Safety

__all__ = [
    "Category",
    "Cvar",
    "CvarHandle",
    "DropWarning",
    "Error",
    "Event",
    "InvalidHandleError",
    "InvalidValueError",
    "NotNowError",
    "NotSupportedError",
    "Occurrence",
    "Pvar",
    "PvarHandle",
    "PvarSession",
    "ReadOnlyError",
    "Registration",
    "Safety",
    "Source",
    "UnknownNameError",
    "UnsafeError",
    "UnsafeWarning",
    "categories",
    "category",
    "cvar",
    "cvars",
    "event",
    "events",
    "pvar",
    "pvars",
    "sources",
]
