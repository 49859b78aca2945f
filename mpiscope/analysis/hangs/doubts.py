"""Why a finding is only a suspicion. The manual's page on hangs explains each reason."""

from enum import StrEnum


class Doubt(StrEnum):
    """A step of `proof` that has failed. Each completes "rank 2 is ..."."""

    RUNNING = "still running, and its next call may clear it"
    IDLE = "idle, so running the matching call there would clear it"
    POLLING = "only polling, so giving up or doing something else would clear it"
    THREADS = "running other threads, and a call from one of them would clear it"
    UNSEEN_THREADS = "free to call MPI from threads that mpiscope cannot see, which would clear it"
    CALLBACK = "not past the callbacks and tools that MPI_Finalize runs, which may communicate"
    OPEN_SESSION = "holding a session open, and may go on with that"
    NEXT_SESSION = "ending one session, and may go on with another"
    CRASH = "the only rank outside MPI at the crash, so is taken for its cause"
    TOOL = "under a tool, which may only be delaying the call"
    INFERRED = "in a call whose partners are inferred, and it may be slow"
    MATCHED = "in a matched transfer, which may just be slow"
    UNDECIDED = "waiting for a transfer that wildcards or threads may or may not have matched"
    PARTIAL_COLLECTIVE = "in a collective that may not need the absent ranks, and may just be slow"
    STOPPED = "yet to be seen running in its call, and may just be stopped"
    SEEN_ONCE = "yet to be seen waiting twice, and may just be slow"
    UNCOUNTED = "missing from the count of pending messages, one of which may match"
    FREED = "waiting on a communicator whose counts a member has freed, where a match may be"
    UNVERIFIED = "on a communicator that could not be identified on all ranks"
    LATE = "watched since after MPI began, so earlier traffic may still match"
    INCOMPLETE = "short of part of its record, where a match may be"
