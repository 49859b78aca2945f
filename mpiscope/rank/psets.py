"""The process sets that a rank's sessions list, read again over time."""

import contextlib
import ctypes
import json
from collections.abc import Iterator
from ctypes import byref, c_int
from typing import Any

from mpiscope.mpit import _vendors
from mpiscope.mpit._library import Library
from mpiscope.rank.core import Probe
from mpiscope.recording import Row

_WORLD = b"mpi://WORLD"
# On Open MPI, using a group that was made from any other pset can crash.
_SAFE_IN_OPEN_MPI = (_WORLD, b"mpi://SELF", b"mpix://SHARED")
# More than MPI_MAX_PSET_NAME_LEN, MPI_MAX_INFO_KEY and MPI_MAX_INFO_VAL in every ABI.
_TEXT_BYTES = 2048


class Psets:
    """Reports each pset of each session once, with its size, members and info.

    The program's sessions are only asked for names. Questions that can fail go to a session of the
    agent's own, because the program's may make errors fatal. While the program has no session, the
    agent's is reported as session None.
    """

    def __init__(self, probe: Probe, library: Library) -> None:
        self._probe, self._library = probe, library
        # These calls can wait for a lock of MPI's or for the launcher, so they release the GIL.
        self._mpi = ctypes.CDLL(probe.libmpi)
        self._usable = hasattr(self._mpi, "MPI_Session_init")
        self._own_session: Any = None
        self._listed: dict[int | None, int] = {}
        self._described: dict[bytes, Row] = {}
        self._ended: set[int] = set()

    def read(self) -> None:
        sessions = {id: at for id, at in self._probe.sessions().items() if id not in self._ended}
        for id, handle in sessions.items():
            self._list(id, self._library.abi.handle(handle))
        if not sessions and not self._ended and self._open_own_session():
            self._list(None, self._own_session)

    def end_session(self, id: int) -> None:
        if handle := self._probe.sessions().get(id):
            self._list(id, self._library.abi.handle(handle))
        self._ended.add(id)

    def _open_own_session(self) -> bool:
        if self._own_session is None and self._usable:
            mpi, abi = self._mpi, self._library.abi
            info, session = abi.handle(), abi.handle()
            mpi.MPI_Info_create(byref(info))
            level = f"MPI_THREAD_{(self._probe.thread_level or 'single').upper()}"
            mpi.MPI_Info_set(info, b"thread_level", level.encode())
            errors_return = self._library.predefined("MPI_ERRORS_RETURN")
            with self._keeping_thread_mode():
                self._usable = not mpi.MPI_Session_init(info, errors_return, byref(session))
            mpi.MPI_Info_free(byref(info))
            self._own_session = session if self._usable else None
        return self._own_session is not None

    @contextlib.contextmanager
    def _keeping_thread_mode(self) -> Iterator[None]:
        """Restores a flag that Open MPI sets for any session below THREAD_MULTIPLE."""
        if not hasattr(self._mpi, "opal_single_threaded"):
            yield
            return
        flag = ctypes.c_bool.in_dll(self._mpi, "opal_single_threaded")
        before = flag.value
        yield
        flag.value = before

    def _list(self, id: int | None, session: Any) -> None:
        """Reports a session's new psets. Its list only grows, and a name keeps its index."""
        known = self._listed.get(id, 0)
        with self._probe.internal_calls(through_tools=True):
            names = self._names(session, known)
        ticks = self._probe.ticks()
        self._listed[id] = known + len(names)
        rows = [{"session": id, "first_seen_ticks": ticks, **self._describe(n)} for n in names]
        self._probe.rows("psets", rows)
        for index, row in enumerate(rows, known):
            known_size = -1 if row["size"] is None else row["size"]
            self._probe.core.mpiscope_pset_appeared(-1 if id is None else id, index, known_size)

    def _names(self, session: Any, first: int) -> list[bytes]:
        no_info, count = self._library.predefined("MPI_INFO_NULL"), c_int()
        if self._mpi.MPI_Session_get_num_psets(session, no_info, byref(count)):
            return []
        names = []
        for index in range(first, count.value):
            name, size = ctypes.create_string_buffer(_TEXT_BYTES), c_int(_TEXT_BYTES)
            if self._mpi.MPI_Session_get_nth_pset(session, no_info, index, byref(size), name):
                break
            names.append(name.value)
        return names

    def _may_ask_about(self, name: bytes) -> bool:
        """A tool may list a name that the library does not know, which aborts some libraries."""
        if not self._open_own_session():
            return False
        returns_errors = _vendors.returns_pset_errors(self._library.vendor, self._library.version)
        return returns_errors or name in self._names(self._own_session, 0)

    def _describe(self, name: bytes) -> Row:
        if name not in self._described:
            may_ask = self._may_ask_about(name)
            info, members = (self._info(name), self._members(name)) if may_ask else ({}, None)
            self._described[name] = {
                "name": name.decode(errors="replace"),
                "size": _size(info, members),
                "members": members,
                "info": json.dumps(info),
            }
        return self._described[name]

    def _info(self, name: bytes) -> dict[str, str]:
        mpi, info, count = self._mpi, self._library.abi.handle(), c_int()
        with self._probe.internal_calls(through_tools=True):
            if mpi.MPI_Session_get_pset_info(self._own_session, name, byref(info)):
                return {}
        if info.value == self._library.handles["MPI_INFO_NULL"]:
            return {}
        mpi.MPI_Info_get_nkeys(info, byref(count))
        pairs = {}
        for index in range(count.value):
            key, value = (ctypes.create_string_buffer(_TEXT_BYTES) for _ in range(2))
            mpi.MPI_Info_get_nthkey(info, index, key)
            mpi.MPI_Info_get_string(info, key, byref(c_int(_TEXT_BYTES)), value, byref(c_int()))
            pairs[key.value.decode(errors="replace")] = value.value.decode(errors="replace")
        mpi.MPI_Info_free(byref(info))
        return pairs

    def _members(self, name: bytes) -> list[int] | None:
        if self._library.vendor == "Open MPI" and name not in _SAFE_IN_OPEN_MPI:
            return None
        with self._group(_WORLD) as world, self._group(name, through_tools=True) as group:
            return _translate(self._mpi, group, world)

    @contextlib.contextmanager
    def _group(self, name: bytes, through_tools: bool = False) -> Iterator[Any]:
        """The group of a pset, or None if it cannot be made."""
        group = self._library.abi.handle()
        with self._probe.internal_calls(through_tools):
            failed = self._mpi.MPI_Group_from_session_pset(self._own_session, name, byref(group))
        try:
            yield None if failed else group
        finally:
            if not failed:
                self._mpi.MPI_Group_free(byref(group))

    def release(self) -> None:
        session, self._own_session, self._usable = self._own_session, None, False
        if session is not None:
            self._mpi.MPI_Session_finalize(byref(session))


def _size(info: dict[str, str], members: list[int] | None) -> int | None:
    if info.get("mpi_size", "").isdecimal():
        return int(info["mpi_size"])
    return None if members is None else len(members)


def _translate(mpi: ctypes.CDLL, group: Any, world: Any) -> list[int] | None:
    """The ranks in `world` of a group's members, or None unless all are in it."""
    if group is None or world is None:
        return None
    size = c_int()
    mpi.MPI_Group_size(group, byref(size))
    ranks, found = (c_int * size.value)(*range(size.value)), (c_int * size.value)()
    failed = mpi.MPI_Group_translate_ranks(group, size, ranks, world, found)
    return None if failed or min(found, default=0) < 0 else list(found)
