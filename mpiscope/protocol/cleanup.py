"""What the owner of a job tells its reaper."""

from typing import NamedTuple


class CleanupList(NamedTuple):
    """All that must not outlive the owner. It travels as a JSON array."""

    # Each process's id and start time. Its descendants end with it.
    processes: list[tuple[int, str]]
    # The command that cancels each batch job.
    batch_jobs: list[list[str]]
    files: list[str]
    # The inode of each file of MPI's shared memory, by its path.
    shared_memory: dict[str, int]
