"""`mpiscope run` inside a launcher, where every rank runs it."""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from select import select
from typing import NoReturn

from mpiscope._errors import Error
from mpiscope._log import say, survive
from mpiscope.collect.client import preloading
from mpiscope.launch.job.foreground import HANG_STATUS, ForegroundProcess
from mpiscope.launch.mpi import rank_variables
from mpiscope.run import owner, rendezvous
from mpiscope.run.settings import CHECK_STATUS, RunSettings

# Slurm kills what is left of a step once its tasks have ended, and so would cut the owner short.
_SLURM_GRACE_S = 10


def run(command: Sequence[str], settings: RunSettings) -> int:
    """Only the rank that starts the owner returns. The others become the program."""
    if settings.output is None:
        raise Error(
            "Inside a launcher the ranks find each other through the recording's directory. Give "
            "-o DIR, on a file system that all nodes share."
        )
    if shutil.which(command[0]) is None:
        raise Error(f"The program {command[0]!r} was not found. Put it on PATH, or give its path.")
    path = Path(settings.output).expanduser().absolute()
    if (added := rendezvous.claim_or_join(path, rank_variables.this_launch().name)) is not None:
        _become(command, _environment(added))
    process, added = owner.start(owner.__name__, command, replace(settings, output=str(path)))
    pipe = process.stdout
    assert pipe is not None

    def is_aborted() -> bool:
        return bool(select([pipe], [], [], 0)[0]) and pipe.readline() == b"abort\n"

    with pipe, ForegroundProcess(own_group=False) as foreground:
        status = foreground.run(command, _environment(added), kill_if=is_aborted)
        status = HANG_STATUS if foreground.has_killed else status
    if status == 0:
        if process.wait() == CHECK_STATUS:
            return CHECK_STATUS
    # Other ranks may wait for this one, so their launcher must soon hear that it has failed.
    elif rank_variables.is_slurm_task():
        with survive("waiting for the recording's owner", subprocess.TimeoutExpired):
            process.wait(_SLURM_GRACE_S)
    return status


def _environment(added: dict[str, str]) -> dict[str, str]:
    return os.environ | added | preloading.environment(added["LD_PRELOAD"])


def _become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        say(f"Cannot run {command[0]}: {error.strerror}.")
        raise SystemExit(126) from None
