"""What the probe knows of this rank's live communicators."""

import ctypes

from mpiscope.mpit._library import Library


class CommState(ctypes.Structure):
    """struct comm_state in the probe. `key` is equal on all members."""

    _fields_ = (
        ("handle", ctypes.c_uint64),
        ("key", ctypes.c_uint64),
        ("collectives", ctypes.c_uint64),
        ("peers", ctypes.POINTER(ctypes.c_int)),
        ("peer_count", ctypes.c_int),
        ("ranks_in_job", ctypes.c_int),
        ("key_is_sure", ctypes.c_int),
    )


def live_comms(library: Library) -> list[CommState]:
    assert library.registry is not None
    count = 64
    while True:
        states = (CommState * count)()
        count = library.registry.mpiscope_comm_states(states, len(states))
        if count <= len(states):
            return states[:count]


def peers_of(library: Library, handle: int) -> list[int] | None:
    """The ranks in the job that a communicator's rank numbers stand for."""
    found = (comm for comm in live_comms(library) if comm.handle == handle)
    return next((comm.peers[: comm.peer_count] for comm in found), None)


def open_collectives(library: Library) -> int:
    assert library.registry is not None
    return int(library.registry.mpiscope_open_collectives())
