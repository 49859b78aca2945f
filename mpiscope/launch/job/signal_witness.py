"""Tells a signal that was sent to this process alone from one that the launcher got too."""

import re
import shutil
import subprocess
import time
from pathlib import Path

from mpiscope._log import survive
from mpiscope._processes import signals_blocked, wait_until

# How far apart one sender's signals to the processes of a job may be.
_SPREAD_S = 0.5
# This process may get to its own much later, behind other signals or on a busy node.
_REMEMBERED_S = 10.0


class SignalWitness:
    """An idle process beside the launcher, which blocks all signals, so that they stay listed.

    What is sent to the launcher's process group, or to every process of the job, reaches it too.
    It is `cat`, so that a signal to all processes named python or mpiscope does not.
    """

    def __init__(self, process_group: int | None) -> None:
        self._process_group = process_group
        self._process = self._start()
        self._received_s: dict[int, float] = {}

    def refresh(self) -> None:
        """Notes the signals that have come. Call it often, so that their times are known."""
        with survive("reading the witness's signals", OSError):
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            listed = re.search(r"^ShdPnd:\s*(\w+)", status, re.MULTILINE)
            pending = int(listed[1], 16) if listed else 0
            if numbers := [bit + 1 for bit in range(64) if pending >> bit & 1]:
                self._received_s |= dict.fromkeys(numbers, time.monotonic())
                # Only a new process can show the same signal again.
                fresh = self._start()
                self.close()
                self._process = fresh

    def also_received(self, number: int) -> bool:
        """Whether it has got a signal that this process has just got. A no takes half a second."""
        since_s = time.monotonic() - _REMEMBERED_S

        def has_come() -> bool:
            self.refresh()
            return self._received_s.get(number, 0.0) > since_s

        wait_until(has_come, _SPREAD_S)
        return self._received_s.pop(number, 0.0) > since_s

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # It ends with its input, if this process is killed.
        with signals_blocked():
            return subprocess.Popen(
                [shutil.which("cat") or "/bin/cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=self._process_group,
            )
