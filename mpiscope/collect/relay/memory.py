"""How much memory a rank has, and how near its cgroup or its node is to the limit."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mpiscope._log import survive
from mpiscope.recording import Row

# The ranks under one limit share a reading of it for this long.
_SHARED_NS = 10**9
# A kill for lack of memory counts as recent for between one and two of these.
_RECENT_NS = 20 * 10**9


class _Files(NamedTuple):
    """A cgroup's files, and the lines of its memory.stat for the cache of files."""

    limit: str
    usage: str
    cache: tuple[str, str]
    events: str


_V1 = _Files(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "memory.oom_control",
)
_V2 = _Files("memory.max", "memory.current", ("active_file", "inactive_file"), "memory.events")


class _Cgroup(NamedTuple):
    name: str
    folder: Path
    files: _Files

    def limit_bytes(self) -> int | None:
        with survive("reading a cgroup's limit", OSError):
            text = (self.folder / self.files.limit).read_text().strip()
            return int(text) if text.isdigit() else None
        return None

    def used_bytes(self) -> int:
        """The kernel gives up its cache of files before it kills a process."""
        stat = dict(map(str.split, (self.folder / "memory.stat").read_text().splitlines()))
        cache = sum(int(stat.get(name, 0)) for name in self.files.cache)
        return max(int((self.folder / self.files.usage).read_text()) - cache, 0)


def _sizes(path: Path) -> dict[str, int]:
    """The lines of a file in /proc that are in kB."""
    lines = (line.split() for line in path.read_bytes().splitlines() if line.endswith(b" kB"))
    return {each[0][:-1].decode(): int(each[1]) << 10 for each in lines if each[1].isdigit()}


def _cgroups(proc: Path, pid: int) -> Iterator[_Cgroup]:
    """The cgroups of a process that are visible from here, the outermost first."""
    memberships = os.fsdecode((proc / f"{pid}/cgroup").read_bytes()).splitlines()
    for mount in os.fsdecode((proc / "self/mountinfo").read_bytes()).splitlines():
        _, _, _, root, folder, *_, kind, _, options = mount.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in options.split(",")):
            files, controller = (_V2, "") if kind == "cgroup2" else (_V1, "memory")
            # A space or a backslash is written as its octal code.
            root = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), root)
            for _, controllers, name in (line.split(":", 2) for line in memberships):
                own = PurePosixPath(name)
                for each in [*reversed(own.parents), own]:
                    # A container sees only its own part of the tree.
                    is_visible = each.is_relative_to(root) and ".." not in own.parts
                    if is_visible and controller in controllers.split(","):
                        yield _Cgroup(str(each), Path(folder, each.relative_to(root)), files)


@functools.lru_cache(maxsize=1024)
def _limit_and_use(proc: Path, cgroup: _Cgroup | None, turn: int) -> Row:
    with survive("reading the limit on memory", OSError, KeyError, ValueError):
        if cgroup is not None and (limit := cgroup.limit_bytes()) is not None:
            return {"cgroup": cgroup.name, "limit_bytes": limit, "used_bytes": cgroup.used_bytes()}
        sizes = _sizes(proc / "meminfo")
        total = sizes["MemTotal"]
        return {"limit_bytes": total, "used_bytes": total - sizes["MemAvailable"]}
    return {}


def _oom_kills(path: Path) -> int | None:
    with survive("counting kills for lack of memory", OSError, KeyError, ValueError):
        return int(dict(map(str.split, path.read_text().splitlines()))["oom_kill"])
    return None


class MemoryMeter:
    """`earlier_kills` is the node's count of kills for lack of memory when the rank began."""

    def __init__(self, pid: int, proc: Path = Path("/proc"), earlier_kills: int = -1) -> None:
        self._pid, self._proc = pid, proc
        self._status = proc / f"{pid}/status"
        self._highest_bytes = 0
        self._kill_counters = {"node": proc / "vmstat"}
        with survive("finding a rank's cgroup", OSError, ValueError):
            counters = [each.folder / each.files.events for each in _cgroups(proc, pid)]
            if own := [path for path in counters if _oom_kills(path) is not None]:
                self._kill_counters = {"cgroup": own[-1]} | self._kill_counters
        first = self._count_kills()
        if earlier_kills >= 0 and first["node"] != earlier_kills:
            first = {"cgroup": 0, "node": earlier_kills}
        # A process that is being killed may still seem alive, so the older one is compared.
        self._kills = [first, first]
        self._kills_turn = 0

    def _count_kills(self) -> dict[str, int | None]:
        return {where: _oom_kills(path) for where, path in self._kill_counters.items()}

    def recent_oom_kill(self) -> str | None:
        """Where the kernel has lately killed for lack of memory: "cgroup", "node" or nowhere."""
        for where, count in self._count_kills().items():
            if count is not None and (before := self._kills[0][where]) is not None:
                return where if count > before else None
        return None

    @functools.cached_property
    def _cgroup(self) -> _Cgroup | None:
        """The one with the lowest limit, unless the node has less than that."""
        lowest = None
        with survive("finding a rank's cgroup", OSError, KeyError, ValueError):
            lowest_bytes = _sizes(self._proc / "meminfo")["MemTotal"]
            for cgroup in _cgroups(self._proc, self._pid):
                if (limit := cgroup.limit_bytes()) is not None and limit < lowest_bytes:
                    lowest, lowest_bytes = cgroup, limit
        return lowest

    def read(self, now_ns: int) -> Row | None:
        """The columns of `memory` that the kernel knows. None if the process is ending."""
        if (turn := now_ns // _RECENT_NS) != self._kills_turn:
            self._kills, self._kills_turn = [self._kills[1], self._count_kills()], turn
        with survive("reading a rank's memory", OSError, KeyError):
            sizes = _sizes(self._status)
            rss, highest = sizes["VmRSS"], sizes.get("VmHWM", 0)
            # The kernel's own mark catches a new peak between two readings.
            peak = max(highest, rss) if highest > self._highest_bytes else rss
            self._highest_bytes = max(highest, self._highest_bytes)
            heap = sizes["RssAnon"] + sizes.get("VmSwap", 0) if "RssAnon" in sizes else None
            limit = _limit_and_use(self._proc, self._cgroup, now_ns // _SHARED_NS)
            return {"rss_bytes": rss, "peak_bytes": peak, "anonymous_bytes": heap, **limit}
        return None
