"""Running the checks."""

from typing import get_args

from mpiscope.analysis.callers import with_paths
from mpiscope.analysis.cell_code import with_code
from mpiscope.analysis.checks.backlog import message_backlog
from mpiscope.analysis.checks.crashes import crashes
from mpiscope.analysis.checks.failed_calls import failed_calls
from mpiscope.analysis.checks.faults import local_faults
from mpiscope.analysis.checks.leaks import leaked_objects
from mpiscope.analysis.checks.mismatches import find_mismatches
from mpiscope.analysis.checks.potential_deadlocks import potential_deadlocks
from mpiscope.analysis.checks.requests import leaked_requests, truncated_receives
from mpiscope.analysis.checks.unreceived import unjoined_collectives, unreceived_messages
from mpiscope.analysis.checks.windows import beyond_windows
from mpiscope.analysis.file_folders import with_folders
from mpiscope.analysis.finding import Finding, Severity
from mpiscope.recording.snapshot import Snapshot

# Each takes a snapshot and gives its findings. Among equally grave ones, a cause comes before what
# it may lead to.
_CHECKS = (
    truncated_receives,
    find_mismatches,
    local_faults,
    beyond_windows,
    leaked_objects,
    failed_calls,
    crashes,
    unjoined_collectives,
    unreceived_messages,
    leaked_requests,
    message_backlog,
    potential_deadlocks,
)
_STEADY_NS, _CHANGING_NS = 15 * 10**9, 10**9


class _Cache:
    """A reader's last result, which several views ask for."""

    last: tuple[int, list[Finding]] | None = None
    # When that was worked out, and its `fault_chunks` then.
    now_ns = 0
    chunks: object = None


def find_faults(snapshot: Snapshot) -> list[Finding]:
    """What is wrong with the run, other than hangs. Errors come first."""
    cache = snapshot.reader_state(_Cache)
    if (last := cache.last) is None or last[0] != snapshot.version:
        found = [
            with_code(snapshot, with_folders(snapshot, with_paths(snapshot, finding)))
            for check in _CHECKS
            for finding in check(snapshot)
        ]
        found.sort(key=lambda finding: get_args(Severity).index(finding.severity))
        last = cache.last = snapshot.version, found
        cache.now_ns, cache.chunks = snapshot.now_ns, fault_chunks(snapshot)
    return last[1]


def fault_chunks(snapshot: Snapshot) -> object:
    """A value that changes when a rank does something new, which may well be a fault."""
    return [snapshot.manifest.tables.get(name) for name in ("signatures", "faults", "endings")]


def recent_faults(snapshot: Snapshot) -> list[Finding]:
    """As `find_faults`, for every refresh of a page: in a steady run it may be some seconds old."""
    cache = snapshot.reader_state(_Cache)
    age_ns = snapshot.now_ns - cache.now_ns
    patience_ns = _STEADY_NS if cache.chunks == fault_chunks(snapshot) else _CHANGING_NS
    if cache.last is not None and snapshot.live and 0 <= age_ns < patience_ns:
        return cache.last[1]
    return find_faults(snapshot)
