"""Taking snapshots of a recording, finished or still growing."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Hashable
from pathlib import Path

from mpiscope._log import log, survive
from mpiscope._processes import wait_until
from mpiscope.recording.cache import ATTEMPTS, ReadCache
from mpiscope.recording.directory import LOCK, MANIFEST
from mpiscope.recording.manifest import Manifest
from mpiscope.recording.snapshot import Snapshot

# Where a lock cannot tell, a writer that has not committed for this long is taken for dead.
_SILENCE_S = 15.0
# A run holds the lock before its writer has started, and its program may be at work by then.
_START_S = 30.0


class Reader:
    """Takes snapshots of a recording, which share what they have read. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._manifest_path = str(self.path / MANIFEST)
        self._cache = ReadCache(self.path)
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        wait_until(lambda: os.path.lexists(self._manifest_path) or not self._is_locked(), _START_S)
        self.snapshot()

    def snapshot(self) -> Snapshot:
        """The recording as of its last commit; the same object until that changes."""
        with self._lock:
            known = self._snapshot
            for _ in range(ATTEMPTS):
                # The writer is asked first, as it may close between the two questions.
                locked = (known is None or known.live) and self._is_locked()
                manifest = self._cache.newest_manifest()
                live = not manifest.closed and self._is_live(manifest, locked)
                if known and known.manifest is manifest and live == known.live:
                    return known
                snapshot = Snapshot(self._cache, manifest, live)
                if not snapshot.deleted_since:
                    break
            self._snapshot = snapshot
            self._cache.forget_unlisted(manifest)
            return snapshot

    def commit_stamp(self) -> Hashable:
        """A value that differs after each commit, and costs one system call."""
        with survive("looking at the manifest", OSError):
            status = os.lstat(self._manifest_path)
            return status.st_ino, status.st_mtime_ns
        return None

    def _is_locked(self) -> bool | None:
        """Whether a writer holds the lock; None on a file system that has no locks."""
        try:
            file = os.open(self.path / LOCK, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            log.debug("Cannot ask for the recording's lock, so its age decides: %s", error)
            return None
        finally:
            os.close(file)
        return False

    def _is_live(self, manifest: Manifest, locked: bool | None) -> bool:
        if locked is not None and (locked or manifest.host == socket.gethostname()):
            return locked
        with survive("looking at the manifest's age", OSError):
            return time.time() - os.lstat(self._manifest_path).st_mtime < _SILENCE_S
        return False
