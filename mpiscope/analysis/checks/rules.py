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
    failed_calls,
    crashes,
    unjoined_collectives,
    unreceived_messages,
    leaked_requests,
    leaked_objects,
    message_backlog,
    potential_deadlocks,
)


class _Cache:
    """A reader's last result, which several views ask for."""

    last: tuple[int, list[Finding]] | None = None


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
    return last[1]
