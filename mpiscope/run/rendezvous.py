"""How the ranks of a launch that we did not make agree on one recording.

The rank that claims the recording's directory starts the owner. That leaves the ticket in a file
there, where the other ranks wait for it.
"""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpiscope._errors import Error
from mpiscope._log import hint, survive
from mpiscope.recording import directory

# How long the claim may stand without a word from its rank, and then without the ticket.
_CLAIM_S, _START_S = 15.0, 180.0


def claim_or_join(path: Path, launch: str) -> dict[str, str] | None:
    """None if this rank has claimed `path`. Else what the owner has published."""
    started, pause_s = time.monotonic(), 0.02
    while True:
        found, waited_s = _read(path), time.monotonic() - started
        if found is not None and found["launch"] == launch:
            if found["environment"] is not None:
                return dict(found["environment"])
            if waited_s > _START_S:
                raise Error(f"The recording in {path} has not started in time. {hint()}")
        else:
            try:
                directory.create(path)
            except Error:
                is_claimed = os.path.lexists(path / directory.LOCK) and _is_ours(path.stat())
                if found is not None or not is_claimed or waited_s > _CLAIM_S:
                    raise
            else:
                publish(path, launch, None)
                return None
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.2, 0.5)


def publish(path: Path, launch: str, environment: Mapping[str, str] | None) -> None:
    draft = path / f".{directory.RENDEZVOUS}.draft"
    draft.touch(0o600)
    draft.write_text(json.dumps({"launch": launch, "environment": environment}))
    draft.replace(path / directory.RENDEZVOUS)


def withdraw(path: Path) -> None:
    """The ticket is a secret, and no part of the recording."""
    (path / directory.RENDEZVOUS).unlink(missing_ok=True)


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid()


def _read(path: Path) -> dict[str, Any] | None:
    """Another user's file counts for nothing: it says which library a rank is to load."""
    with survive("reading the ticket", OSError), open(path / directory.RENDEZVOUS) as file:
        if _is_ours(os.fstat(file.fileno())):
            return dict(json.load(file))
    return None
