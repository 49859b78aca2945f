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


class Problem(IntEnum):
    """What a rank has found wrong by itself. A recording has the names, in lower case."""

    # A call returned an error, or the library ended the job for one. `value` is the error class.
    FAILED = 1
    FATAL = 2
    BEFORE_INIT = 3
    AFTER_FINALIZE = 4
    NOT_MAIN_THREAD = 5
    # The other call is the one that was in flight.
    CONCURRENT_THREADS = 6
    # The rest are found only where buffers are checked. The other call completed the request.
    MODIFIED = 7
    # The other site is the line that released the buffer. It has no function.
    FREED = 8
    OUT_OF_SCOPE = 9
    # The other call is the pending one, and `value` the bytes that they share.
    RECEIVE_INTO_RECEIVE = 10
    RECEIVE_INTO_SEND = 11
    SEND_FROM_RECEIVE = 12
    ALIASED = 13
    SELF_OVERLAP = 14
    NULL_BUFFER = 15
    # `value` is the bytes that the call needs, and `other_value` the most that there are.
    SHORT_BUFFER = 16
    SHORT_RECEIVE_BUFFER = 17
    # The other call made the datatype or the request, or freed it.
    UNCOMMITTED_TYPE = 18
    FREED_TYPE = 19
    STARTED_TWICE = 20
    NOT_PERSISTENT = 21
    LISTED_TWICE = 22
    FREED_RECEIVE = 23
    DROPPED_COLLECTIVE = 24
    NO_EPOCH = 25
    # The other call is the last access.
    OPEN_EPOCH = 26
    BEFORE_WINDOW = 27
    # `value` is the bytes of the data, and `other_value` those of the room for it.
    TARGET_MISMATCH = 28
    # These are no faults, but count the calls that a check has left out.
    UNCOMPARED = 29
    UNREAD = 30
    UNLISTED = 31


class Cause(IntEnum):
    """How a rank ended. A recording has the names, in lower case."""

    UNKNOWN = 0
    SIGNAL = 1
    ABORT = 2
    FATAL_ERROR = 3
    EXIT = 4
