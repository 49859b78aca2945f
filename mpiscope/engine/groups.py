"""The ranks in the job that make up a group or a communicator."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int
from typing import TYPE_CHECKING, Any

from mpiscope.mpit._library import Library

if TYPE_CHECKING:
    from mpiscope.engine.probe import Probe


@contextlib.contextmanager
def made_group(mpi: ctypes.CDLL, library: Library, make: Any, *args: object) -> Iterator[Any]:
    """The group that `make(*args, &group)` gives, or None if it fails."""
    group = library.abi.handle()
    if make(*args, byref(group)):
        yield None
        return
    try:
        yield group
    finally:
        mpi.MPI_Group_free(byref(group))


def translate(mpi: ctypes.CDLL, group: Any, world: Any) -> list[int] | None:
    """None unless every member is in `world`."""
    if group is None or world is None:
        return None
    size = c_int()
    mpi.MPI_Group_size(group, byref(size))
    ranks, found = (c_int * size.value)(*range(size.value)), (c_int * size.value)()
    failed = mpi.MPI_Group_translate_ranks(group, size, ranks, world, found)
    return None if failed or min(found, default=0) < 0 else list(found)


def members_of_comm(probe: "Probe", library: Library, comm: int) -> list[int] | None:
    if comm == library.handles["MPI_COMM_WORLD"]:
        return list(range(probe.size))
    if comm == library.handles["MPI_COMM_SELF"]:
        return [probe.rank]
    return None
