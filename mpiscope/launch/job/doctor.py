"""The checks of `mpiscope doctor`. Each problem's text ends with its fix."""

import contextlib
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpiscope._errors import Error
from mpiscope._log import hint
from mpiscope.analysis.query import totals
from mpiscope.launch.job.job import Job
from mpiscope.launch.job.two_ranks import PAYLOAD
from mpiscope.launch.mpi.launcher import Launcher, find_launcher
from mpiscope.launch.mpi.library import Mpi, find_mpi
from mpiscope.launch.mpi.variables import list_variables
from mpiscope.launch.reaper import JobReaper
from mpiscope.probe import files
from mpiscope.recording.reader import Reader

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"

_PROGRAM = (sys.executable, "-P", "-m", "mpiscope.launch.job.two_ranks")
_TIMEOUT_S = 60
_MOST_OUTPUT = 2000
_ADVICE_IF_NONE = {
    "cvar": "Use Open MPI or MPICH to see the library's own settings.",
    "pvar": "MPICH has some when it is built with --enable-mpit-pvars=all.",
    "event": "Only some builds of MPI 4 libraries have any.",
}


@dataclass(frozen=True)
class Check:
    state: str
    subject: str
    text: str


def run_checks(prefix: Path | None, launcher: str | None) -> Iterator[Check]:
    """Yields each check when done. They stop at a problem that later ones would only repeat."""
    subject = "MPI"
    try:
        mpi = find_mpi(prefix)
        yield Check(OK, subject, f"{mpi}, {mpi.library}")
        subject = "ABI"
        if not (core := files.core_library(mpi.abi)).is_file():
            raise Error(f"{mpi.abi}, but its probe {core} is missing. Install mpiscope again.")
        yield Check(OK, subject, mpi.abi)
        subject = "Launcher"
        found = find_launcher(2, prefix, launcher)
        yield Check(OK, subject, shlex.join(found.command))
        subject = "MPI_T"
        yield from _check_mpit(mpi)
        subject = "Two ranks"
        yield Check(OK, subject, _check_two_ranks(found, prefix))
    except Error as error:
        yield Check(PROBLEM, subject, str(error))
    yield _check_jupyter()


def _check_mpit(mpi: Mpi) -> Iterator[Check]:
    variables = list_variables(mpi)
    if not variables.initialized:
        text = "MPI_Init fails in a lone process here, so these counts may be short."
        yield Check(NOTE, "MPI_T", f"{text} Ask again on a compute node.")
    counts = Counter((row["kind"], row["provider"] == "recorder") for row in variables.rows)
    for kind, remedy in _ADVICE_IF_NONE.items():
        theirs = counts[kind, False]
        text = f"{theirs:,} from the library, {counts[kind, True]:,} from mpiscope"
        yield (
            Check(OK, f"{kind}s", text) if theirs else Check(NOTE, f"{kind}s", f"{text}. {remedy}")
        )
    if variables.has_sessions:
        yield Check(OK, "Sessions", "the library has MPI_Session_init")
    else:
        yield Check(NOTE, "Sessions", "none. Open MPI 5 and MPICH 4 have them.")


def _check_two_ranks(found: Launcher, prefix: Path | None) -> str:
    with tempfile.TemporaryDirectory(prefix="mpiscope-doctor-") as scratch:
        with Job(_PROGRAM, 2, output=scratch, mpi=prefix, launcher=found.command) as job:
            failure = _failure(job.launch)
        if failure is not None:
            raise Error(_explain_failure(found, failure))
        matrix = totals.comm_matrix(Reader(job.path).snapshot()).table
    recorded = sorted(matrix.select("source", "dest", "messages", "bytes").rows())
    if recorded != [(0, 1, 1, len(PAYLOAD)), (1, 0, 1, len(PAYLOAD))]:
        raise Error(
            "The launcher succeeded, but the ranks' two messages are not in the recording. Use one "
            "that starts the ranks on this node, and passes LD_PRELOAD and MPISCOPE_* on to them. "
            + hint()
        )
    return "exchanged a message each way, and both were recorded"


def _explain_failure(found: Launcher, watched_failure: str) -> str:
    """Runs the check again unwatched, to tell the MPI's faults from ours."""
    command = found.command_for(_PROGRAM)
    with contextlib.closing(JobReaper()) as reaper:

        def launch(**streams: Any) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(command, env={**os.environ, **found.environment}, **streams)
            reaper.track_process(process.pid)
            return process

        failure = _failure(launch)
    if failure is None:
        return (
            f"They run unwatched, but not watched. {watched_failure}\nUnset LD_PRELOAD and any "
            "MPISCOPE_* variables. If it still fails, report this output as a bug in mpiscope. "
            + hint()
        )
    return (
        f"They fail even unwatched. {failure}\nGet `{shlex.join(command)}` to work, or choose "
        "another MPI with --mpi or another launcher with --launcher."
    )


def _failure(launch: Callable[..., subprocess.Popen[bytes]]) -> str | None:
    """Runs a job, and says how it failed, if it did. The caller ends one that still runs."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = launch(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            if process.wait(_TIMEOUT_S) == 0:
                return None
            ending = f"The launcher ended with status {process.returncode}."
        except subprocess.TimeoutExpired:
            ending = f"The job had not ended after {_TIMEOUT_S} s."
        log.seek(0)
        said = log.read(_MOST_OUTPUT).strip()
    return f"{ending} It said:\n{said}" if said else ending


def _check_jupyter() -> Check:
    if importlib.util.find_spec("jupyter_server_proxy") is not None:
        return Check(OK, "Jupyter", "jupyter-server-proxy is installed")
    return Check(
        NOTE,
        "Jupyter",
        "jupyter-server-proxy is not in this environment. To see the dashboard in a remote "
        "notebook, install it where the Jupyter server runs.",
    )
