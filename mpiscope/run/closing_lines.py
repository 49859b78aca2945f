"""What `mpiscope run` prints once a job is over."""

import shlex
from pathlib import Path

from mpiscope._log import hint, say
from mpiscope._wording import count_text, ranks_text
from mpiscope.protocol.hang_reports import Outcome
from mpiscope.run.settings import CHECK_STATUS


def count_errors(outcome: Outcome | None) -> int:
    return sum(each.is_error for each in outcome.faults or ()) if outcome else 0


def checked_status(status: int, errors: int) -> int:
    """The exit status under --check."""
    if status != 0 or not errors:
        return status
    say(f"Found {count_text(errors, 'error')}, so the exit status is {CHECK_STATUS}.")
    return CHECK_STATUS


def print_outcome(path: Path, outcome: Outcome | None, networked: bool) -> None:
    if outcome is None:
        say(f"The recording in {path} could not be read. {hint()}")
        return
    if outcome.faults is None:
        say(f"The recording could not be checked for faults. {hint()}")
    unseen = [rank for rank, host in outcome.hosts.items() if host is None]
    if not outcome.hosts:
        say(f"The recording in {path} is empty: no MPI call of this job was seen. {hint()}")
    if networked and (unseen or not outcome.hosts):
        say(
            f"Nothing of {ranks_text(unseen) if unseen else 'the job'} reached the hub. The "
            "launcher must pass LD_PRELOAD and MPISCOPE_* on to other nodes, and these must reach "
            "this one, at the address that --hub-address chooses."
        )
    if outcome.hosts:
        for line in outcome.summary:
            say(line)
        say_how_to_view(path)


def say_how_to_view(path: Path) -> None:
    say(f"To see the recording: mpiscope view {shlex.quote(str(path))}")
