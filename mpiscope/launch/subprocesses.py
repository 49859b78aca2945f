"""Running a short command for its output, and waiting for other processes."""

import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from mpiscope._log import log


def capture(
    command: Sequence[str | Path],
    environment: Mapping[str, str | None] | None = None,
    timeout_s: float | None = None,
    stdin: str = "",
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end. One that cannot start, or takes too long, fails with status 1.

    `environment` adds to this process's, and None there removes a variable.
    """
    merged = {**os.environ, **(environment or {})}
    try:
        done = subprocess.run(
            command,
            env={name: value for name, value in merged.items() if value is not None},
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        done = subprocess.CompletedProcess(command, 1, "", str(error))
    if done.returncode != 0:
        log.info("%s ended with status %d: %s", command, done.returncode, done.stderr)
    return done


def is_running(process: psutil.Process) -> bool:
    """False for a zombie too."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    """Returns when the condition holds, or when time runs out."""
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
