"""The codes that the probe writes and a recording keeps."""

from enum import IntEnum, IntFlag

# In the order of MPI_THREAD_SINGLE to MPI_THREAD_MULTIPLE.
THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")

FAMILIES = (
    "send",
    "receive",
    "completion",
    "collective",
    "one_sided",
    "io",
    "communicator",
    "other",
)

# The row that starts a persistent collective has as its `tag` the function that made the request,
# plus this many times that call's ordinal, in 31 bits. Its own `ordinal` counts the starts.
PERSISTENT_TAG_STEP = 1024


class Op(IntEnum):
    """The operation that a record or a pending request stands for."""

    NONE = 0
    SEND = 1
    RECEIVE = 2
    COLLECTIVE = 3
    PROBE = 4
    # A request that no other rank has to match: one-sided, file, partitioned or generalized.
    OTHER = 5


class Flag(IntFlag):
    """What a record says about its operation."""

    POSTS = 1
    COMPLETES = 2
    # Gives, late, the ordinal of a receive that completed while an earlier wildcard was pending.
    NUMBERS = 4
    # Threads raced on the channel, so the ordinal does not tell which message this is.
    UNCERTAIN = 8
    CANCELLED = 16
    ANY_SOURCE = 32
    ANY_TAG = 64
    # A send that cannot complete before its receive is posted, or one that never waits for it.
    SYNCHRONOUS = 128
    BUFFERED = 256
    # Unsuccessful polls; `repeats` of them in a row share the record.
    POLL = 512
    # The operation came from a persistent request.
    PERSISTENT = 1024
    # MPI_Cancel was called on the request; CANCELLED says that it worked.
    CANCELLING = 2048
    # MPI_Request_free ended an active request, so no row COMPLETES it.
    FREED = 4096
    # In this collective the rank receives no bytes from some rank, which it may not wait for.
    EMPTY_BLOCK = 8192
    # MPI_Finalize has run the last of the program's callbacks that could communicate.
    PAST_CALLBACKS = 16384
