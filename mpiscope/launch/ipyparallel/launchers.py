"""Following and cleaning up after one of ipyparallel's launchers, of a controller or of engines."""

import contextlib
import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any

from ipyparallel.cluster.launcher import LauncherError

from mpiscope._errors import Error
from mpiscope._log import hint, survive
from mpiscope._processes import wait_until
from mpiscope._wording import printable
from mpiscope.launch.ipyparallel import batch
from mpiscope.launch.reaper import JobReaper, is_running

_SUBMISSION_S = 10
_OUTPUT_LINES = 40
_LAST_LINES = 10
# A line of ipyparallel's log, or one that only sets others apart.
_NOISE = re.compile(r"\s*\d{4}-\d\d-\d\d [\d:.]+ \[(IPEngine|KernelNanny)|[-=\s]*$")


class LaunchError(Error):
    """What was launched has ended, or did not come up in time."""


@contextlib.contextmanager
def tracked_launch(what: str, reaper: JobReaper, launcher: Callable[[], Any]) -> Iterator[None]:
    """Has the reaper track what the block launches, even if the block is interrupted."""
    try:
        yield
    except (OSError, subprocess.CalledProcessError, LauncherError) as error:
        raise Error(f"Cannot start the {what}: {error}") from error
    except KeyboardInterrupt:
        # In a notebook the launch goes on in a thread of ipyparallel's.
        if launcher() is not None and launcher().parent._async_thread is not None:
            wait_until(lambda: launcher().state != "before", _SUBMISSION_S)
        raise
    finally:
        if launcher() is not None:
            _track(reaper, launcher())


def _track(reaper: JobReaper, launcher: Any) -> None:
    set_quiet(launcher, True)
    if batch.is_batch(launcher):
        if launcher.job_id:
            reaper.track_batch_job(batch.cancel_command(launcher))
        reaper.track_file(launcher.batch_file)
        if launcher.output_file == launcher.trait_defaults("output_file"):
            _track_output_file(reaper, launcher.output_file)
    # A set of local engines is a launcher of launchers.
    for part in [launcher, *getattr(launcher, "launchers", {}).values()]:
        if getattr(part, "process", None) is not None:
            reaper.track_process(part.pid)
            _track_output_file(reaper, part.output_file)


def _track_output_file(reaper: JobReaper, path: str) -> None:
    reaper.track_file(path)
    # It gets what compiled code prints, and lies in a directory that others may read.
    with survive(f"making {path} private", OSError, level=logging.WARNING):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        os.chmod(path, 0o600)


def set_quiet(launcher: Any, quiet: bool) -> None:
    """ipyparallel warns when a process ends, which matters only while we expect it to run."""
    launcher.log = logging.Logger("silent", logging.CRITICAL) if quiet else launcher.parent.log
    launcher.stop_callbacks.clear()


def has_ended(launcher: Any, job: batch.QueuedJob | None = None) -> bool:
    """Whether its process has ended or, if it has submitted one, its `job`."""
    if job is not None:
        job.refresh(time.monotonic())
        return job.ended
    process = getattr(launcher, "process", None)
    return bool(launcher.state == "after") if process is None else not is_running(process)


def launch_error(problem: str, *launchers: Any) -> LaunchError:
    """An error that quotes the end of each launcher's output."""
    quotes = []
    for launcher in launchers:
        lines = launcher.get_output().strip().splitlines()[-_OUTPUT_LINES:]
        said = "\n".join(["said:", *lines]) if lines else "printed nothing."
        quotes.append(f"`{launcher.arg_str}` {said}")
    return LaunchError(f"{problem}. " + "\n".join([*quotes, hint()]))


def output_tail(output: str) -> str:
    """The end of what the engines' launcher, MPI and the program printed once all were up."""
    lines = re.split(r"Completed registration with id \d+", output)[-1].splitlines()
    return printable("\n".join([line for line in lines if not _NOISE.match(line)][-_LAST_LINES:]))
