"""Runs a hub's process, and starts another whenever it is killed."""

import contextlib
import logging
import signal
import subprocess
import threading
from collections.abc import Mapping
from typing import Any

from mpiscope import _processes
from mpiscope._log import log, survive

# A hub that the kernel kills for its memory may well be killed again and again.
_MOST_RESTARTS = 16
_ENVIRONMENT = _processes.ONE_THREAD | _processes.KEEP_POLARS_MEMORY


class HubSupervisor:
    """Each hub inherits `descriptors`. `held` closes them, once the last hub has ended.

    A hub that has crashed is not restarted, since the next would be given the same messages.
    """

    def __init__(
        self, settings: Mapping[str, Any], descriptors: tuple[int, ...], held: contextlib.ExitStack
    ) -> None:
        self._settings, self._descriptors = settings, descriptors
        self._lock, self._may_restart = threading.Lock(), True
        # The thread inherits this too, and so does each hub that it starts.
        with _processes.signals_blocked():
            self.process = self._spawn()
            self._thread = threading.Thread(
                target=self._supervise, args=(held.pop_all(),), name="mpiscope hub", daemon=True
            )
            self._thread.start()

    def is_running(self) -> bool:
        """True between two hubs too."""
        return self._thread.is_alive()

    def wait(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def kill(self) -> None:
        """Ends the hub for good, unless it has ended."""
        with self._lock:
            self._may_restart = False
            self.process.kill()
        self._thread.join()

    def _spawn(self) -> subprocess.Popen[bytes]:
        return _processes.spawn(
            "mpiscope.collect.hub.main",
            self._settings,
            pass_fds=self._descriptors,
            environment=_ENVIRONMENT,
        )

    def _supervise(self, held: contextlib.ExitStack) -> None:
        with held, survive("restarting the hub", OSError, level=logging.WARNING):
            for _ in range(_MOST_RESTARTS):
                status = self.process.wait()
                with self._lock:
                    if status != -signal.SIGKILL or not self._may_restart:
                        return
                    log.warning("The hub was killed, so another is started")
                    self.process = self._spawn()
            self.process.wait()
