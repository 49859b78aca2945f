"""What was seen of a job, as `--json` prints it, and how those of several nodes are merged."""

import enum
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from mpiscope._errors import Error
from mpiscope.protocol.batch import Frame

_COLLECTIVE = re.compile("barrier|bcast|reduce|gather|scatter|alltoall|scan", re.IGNORECASE)
_Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 26)]


class Thread(msgspec.Struct, frozen=True):
    """`frames` are outermost first, and end at the MPI function, if the thread is in one."""

    tid: int
    main: bool
    state: str
    frames: list[Frame]
    # What the program wrote, such as `recv`. None outside MPI.
    call: str | None = None
    # The user's own line, or what stands in for it.
    place: Frame | None = None
    inside_mpi: list[Frame] = []


class Rank(msgspec.Struct, frozen=True):
    """As of the second look. Its first thread is the one that waits in MPI, or else the main one.

    `moved` is None unless both looks saw the rank's whole stack.
    """

    rank: _Number
    host: str
    pid: int
    moved: bool | None
    threads: list[Thread]
    problem: str | None = None


class Verdict(enum.StrEnum):
    PROBABLY_STUCK = "probably_stuck"
    SAME_CALL = "same_call"
    OUTSIDE_MPI = "outside_mpi"
    MOVING = "moving"
    INCOMPLETE = "incomplete"


class Report(msgspec.Struct, frozen=True):
    job: str
    command: str
    size: _Number | None
    ranks: Annotated[list[Rank], msgspec.Meta(min_length=1)]

    @property
    def absent(self) -> list[int]:
        """The ranks that are on other nodes, or have ended."""
        return sorted(set(range(self.size or 0)) - {rank.rank for rank in self.ranks})

    @property
    def verdict(self) -> Verdict:
        if any(rank.moved for rank in self.ranks):
            return Verdict.MOVING
        seen = [rank.threads[0] for rank in self.ranks if rank.threads and rank.moved is not None]
        if any(thread.call is None for thread in seen):
            return Verdict.OUTSIDE_MPI
        if self.absent or len(seen) < len(self.ranks):
            return Verdict.INCOMPLETE
        # All ranks that receive at one line are a deadlock, but all in one collective are none.
        calls = {(thread.call or "", thread.place) for thread in seen}
        if len(calls) == 1 and _COLLECTIVE.search(calls.pop()[0]):
            return Verdict.SAME_CALL
        return Verdict.PROBABLY_STUCK


def merge_files(paths: Sequence[Path]) -> list[Report]:
    """One report for each job in files that `--json` has written."""
    parts = defaultdict(list)
    for path in paths:
        for report in _read(path):
            parts[report.job].append(report)
    if not parts:
        raise Error("These files hold no job. Run `mpiscope why --all --json` where ranks run.")
    merged = []
    for job, reports in parts.items():
        ranks: dict[int, Rank] = {}
        for rank in (rank for report in reports for rank in report.ranks):
            if ranks.setdefault(rank.rank, rank) is not rank:
                raise Error(
                    f"Rank {rank.rank} of the job {job!r} is in these files twice. "
                    "Give one output for each node."
                )
        merged.append(msgspec.structs.replace(reports[0], ranks=[ranks[n] for n in sorted(ranks)]))
    return merged


def _read(path: Path) -> list[Report]:
    fix = "Give one PID, or files that `mpiscope why --all --json` has written."
    try:
        return msgspec.json.Decoder(Report).decode_lines(path.read_bytes())
    except OSError as error:
        raise Error(f"{str(path)!r} cannot be read: {error.strerror}. {fix}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Error(f"{str(path)!r} holds no stacks: {error}. {fix}") from None
