"""The shared-memory segment, stated once: the build turns this into C, the relay into NumPy types.

A segment is a header, the captures of stacks, the notes, the pending operations, the channels, the
tables of the checks, and then one area for each thread. An area is its own header, the counters of
tool layers, the totals, and the ring. Pages cost nothing until they are touched, so the tables can
be generous.
"""

from enum import IntEnum

MAGIC = int.from_bytes(b"mpiscope", "little")
VERSION = 4

PAGE_BYTES = 65536
NOTES_BYTES = 1 << 22
MAX_PENDING = 1 << 16
MAX_CHANNELS = 1 << 18
MAX_AREAS = 256
MAX_TOOLS = 1024
MAX_SLOTS = 1 << 16
MAX_SITES = 1 << 16
MAX_CAPTURES = 128
MAX_SAMPLE_RATE = 1000
MAX_ARGUMENTS = 13
MAX_FAULTS = 512
MAX_USES = 1 << 16
MAX_OBJECT_SITES = 4096
MAX_REACHES = 1 << 14

# A slot is one row of the totals. Its key is function | context << 16 | site << 32. A slot that
# counts sends by peer has TRAFFIC + the size class as its function, and the peer + 1 as its site.
TRAFFIC = 0xFF00
UNKNOWN_CONTEXT = 0xFFFF

# A sampled frame is one word. In Python it is the id of a code object, which has the highest bit
# set, and then a line. A native one is the id of a binary and the offset of a return address.
FRAME_PYTHON = 1 << 63
LINE_BITS = 24
OFFSET_BITS = 40
# These stand for outer frames that were not read, and for CPython outside any Python frame.
FRAME_MORE = 0
FRAME_INTERPRETER = 1


class Phase(IntEnum):
    """The part of a rank's life that the relay is shown: see `enum life` in process/probe.h."""

    LOADED = 0
    INITIALIZING = 1
    UP = 2
    FINALIZED = 3
    DETACHED = 4


class Lost(IntEnum):
    """Indices into the header's `lost`, which counts what did not fit each table."""

    NOTES = 0
    SITES = 1
    TOTALS = 2
    THREADS = 3
    REQUESTS = 4
    CHANNELS = 5
    PATHS = 6


class Kind(IntEnum):
    """The kinds of object that a program makes, and must free."""

    COMMUNICATOR = 0
    DATATYPE = 1
    GROUP = 2
    WINDOW = 3
    FILE = 4
    REQUEST = 5


class Message(IntEnum):
    """What the relay's sampler reports, and the data that follows each `message`."""

    # Its frames, innermost first. There are none if they could not be read.
    SAMPLE = 0
    # The file, a zero and the function, in UTF-32.
    CODE = 1
    # Its path, or nothing for code that was compiled at run time.
    BINARY = 2
    # Its name.
    THREAD = 3
    THREAD_END = 4


class State(IntEnum):
    RUNNING = 0
    SLEEPING = 1
    IO = 2


# A field is a name, a type (an integer's NumPy code or an earlier structure) and maybe a length.
Field = tuple[str, str] | tuple[str, str, int]

STRUCTURES: dict[str, list[Field]] = {
    "header": [
        ("magic", "u8"),
        ("version", "u4"),
        ("generation", "i4"),
        ("rank", "i4"),
        ("size", "i4"),
        ("phase", "u4"),
        ("late", "u2"),
        ("spawned", "u2"),
        ("thread_level", "i4"),
        ("areas", "u4"),
        ("area_bytes", "u8"),
        ("start_ticks", "u8"),
        # How many processes the node's kernel had killed for lack of memory by then, or -1.
        ("oom_kills", "i8"),
        ("pending_used", "u4"),
        ("channels_used", "u4"),
        ("faults_used", "u4"),
        ("uses_used", "u4"),
        ("object_sites_used", "u4"),
        ("reaches_used", "u4"),
        ("requests", "u8"),
        # Less those that were withdrawn without a message.
        ("receives_posted", "u8"),
        ("notes_head", "u8"),
        ("lost", "u8", len(Lost)),
        ("context", "u4"),
        ("sample_rate", "u2"),
        # 0 at first, and between an engine's cells.
        ("is_sampled", "u2"),
        # All 0 unless the program is in the Python that the probe was built for. The last two
        # enclose the interpreter's machine code.
        ("python_version", "u8"),
        ("python_interpreter", "u8"),
        ("python_code_type", "u8"),
        ("python_start", "u8"),
        ("python_end", "u8"),
        # The one thread that the probe starts: 0 until then, and -1 while it starts.
        ("executor_tid", "i8"),
        # The relay writes the rest.
        ("notes_tail", "u8"),
        ("ticks_per_second", "u8"),
        ("period_ns", "u8"),
        ("next_pass_ns", "u8"),
        # The offsets that lead from a thread's Python state to its frames.
        ("to_holder", "u1"),
        ("to_frame", "u1"),
        ("to_instruction", "u1"),
        ("to_previous", "u1"),
        # The thread that each capture is for. The version rises with each change.
        ("captured_version", "u4"),
        ("captured_tids", "i4", MAX_CAPTURES),
    ],
    # A running thread's registers and stack. The rank fills it while `tid` is 0, and sets that
    # last. The relay writes `python_state`, and clears `tid` when it has unwound the stack.
    "capture": [
        ("tid", "i4"),
        ("stack_bytes", "u4"),
        ("in_mpi", "u4"),
        ("in_python", "u4"),
        ("python_state", "u8"),
        ("key", "u8"),
        ("pc", "u8"),
        ("registers", "u8", 32),
        ("stack", "u1", 32768 - 37 * 8),
    ],
    # From the relay's sampler to the relay. Its data is padded to whole words.
    "message": [
        ("kind", "u2"),
        ("state", "u1"),
        ("main", "u1"),
        ("bytes", "u4"),
        ("id", "u8"),
        ("tid", "i4"),
        ("function", "i4"),
        ("context", "u4"),
        ("samples", "u4"),
        # The samples stand for the time from here on, by CLOCK_MONOTONIC.
        ("start_ns", "u8"),
        ("time_ns", "u8"),
    ],
    # An absent peer or tag is -1. An absent communicator, ordinal or request is 0.
    "operation": [
        ("comm", "u4"),
        ("peer", "i4"),
        ("tag", "i4"),
        ("ordinal", "u4"),
        ("request", "u4"),
        ("flags", "u2"),
        ("op", "u2"),
    ],
    "record": [
        ("start", "u8"),
        ("end", "u8"),
        ("sent_bytes", "u8"),
        ("received_bytes", "u8"),
        # A receive's capacity in bytes, or the ticks between a record's polls.
        ("detail", "u8"),
        ("operation", "operation"),
        ("seq", "u4"),
        ("repeats", "u4"),
        ("slot", "u4"),
        ("error", "i4"),
    ],
    # `check` is the sum of the other fields, so that a reader can tell a torn copy.
    "slot": [
        ("key", "u8"),
        ("calls", "u8"),
        ("ticks", "u8"),
        ("max_ticks", "u8"),
        ("sent_bytes", "u8"),
        ("received_bytes", "u8"),
        ("last_start", "u8"),
        ("check", "u8"),
    ],
    # In use while its `op` is not NONE. `waiter` is 1 + the area of the thread that waits for it.
    "pending": [
        ("operation", "operation"),
        ("key", "u8"),
        ("posted", "u8"),
        ("polled", "u8"),
        ("bytes", "u8"),
        ("waiter", "u8"),
    ],
    # In use while its `comm` is not 0.
    "channel_counts": [
        ("comm", "u4"),
        ("peer", "i4"),
        ("tag", "i4"),
        ("sent", "u4"),
        ("received", "u4"),
        ("unverified", "u4"),
        ("key", "u8"),
    ],
    # A call as the program made it. `key` is its slot's, and 0 for no call.
    "arguments": [
        ("key", "u8"),
        ("words", "i8", MAX_ARGUMENTS),
    ],
    # A `Problem` on one line. All but the count is of its first occurrence.
    "fault": [
        ("problem", "u4"),
        ("comm", "u4"),
        ("count", "u8"),
        ("ticks", "u8"),
        ("key", "u8"),
        ("other_key", "u8"),
        ("value", "i8"),
        ("other_value", "i8"),
        ("arguments", "arguments"),
        ("text", "u1", 344),
    ],
    # `code` is a signal, an error class or an exit status. `frames` has three texts for each frame,
    # innermost first and each ended by a zero: a file, a function and a line, or else a binary,
    # nothing and the offset of a return address.
    "ending": [
        ("cause", "u4"),
        ("code", "i4"),
        ("ticks", "u8"),
        ("address", "i8"),
        # The sum over the threads, which shows if the rank went on afterwards.
        ("progress", "u8"),
        ("key", "u8"),
        ("arguments", "arguments"),
        ("comm", "u4"),
        ("frame_bytes", "u4"),
        ("frames", "u1", 32768),
    ],
    # The ordinals of a channel that one signature had: see recorder/checks/uses.h. `span` is the
    # last of them, and in its upper half how many there are. It comes first and is written last.
    "use": [
        ("span", "u8"),
        ("identity", "u8"),
        ("first", "u4"),
        ("stride", "u4"),
        ("successor", "u8"),
        # For a collective: a hash of the arguments as it was last given them, and what was worked
        # out from those.
        ("arguments", "u8"),
        ("sent_bytes", "u8"),
        ("received_bytes", "u8"),
        ("flags", "u4"),
        ("is_measured", "u4"),
        ("signature", "u4"),
        ("comm", "u4"),
        ("peer", "i4"),
        ("tag", "i4"),
    ],
    "object_site": [
        ("key", "u8"),
        ("kind", "u8"),
        ("ticks", "u8"),
        ("made", "u8"),
        ("live", "u8"),
    ],
    # The farthest access to the part of a window that `peer` has, which ends `bytes` after its
    # `displacement`. Without a peer: this rank's own part, and its unit as the displacement. The
    # window is known by the collective that made it. `check` is the sum of the three before it.
    "reach": [
        ("comm", "u4"),
        ("ordinal", "u4"),
        ("peer", "i8"),
        ("ticks", "u8"),
        ("key", "u8"),
        ("displacement", "u8"),
        ("bytes", "u8"),
        ("check", "u8"),
    ],
    "layer_counts": [
        ("calls", "u8"),
        ("self_ticks", "u8"),
        ("passed_by", "u8"),
        ("countdown", "u4"),
        ("period", "u4"),
    ],
    # made = streamed + filtered + depth, except in the middle of an update.
    "thread_area": [
        ("head", "u8"),
        ("made", "u8"),
        ("streamed", "u8"),
        ("filtered", "u8"),
        ("depth", "u8"),
        ("progress", "u8"),
        ("failed_polls", "u8"),
        ("mpi_ticks", "u8"),
        # The call in flight, else the last one.
        ("current", "record"),
        # The innermost call that is in its wrapper, trivial queries included.
        ("arguments", "arguments"),
        # Unsuccessful polls that have not reached the ring yet.
        ("open_poll", "record"),
        # The present run of unsuccessful polls, whatever their lines.
        ("polling_since", "u8"),
        ("polls", "u8"),
        ("polled_ticks", "u8"),
        ("slots_used", "u4"),
        ("ring_records", "u4"),
        ("tid", "i4"),
        ("alive", "u4"),
        # The relay writes these: how far it has read, how many calls it found missing, and the
        # most records that it has found waiting.
        ("tail", "u8"),
        ("dropped", "u8"),
        ("most_unread", "u8"),
    ],
}


def size_of(kind: str) -> int:
    """The bytes of a type. Fields are ordered so that C adds no padding, which the build checks."""
    if kind not in STRUCTURES:
        return int(kind[1:])
    return sum(map(_field_bytes, STRUCTURES[kind]))


def offset_of(structure: str, name: str) -> int:
    fields = STRUCTURES[structure]
    return sum(map(_field_bytes, fields[: [field[0] for field in fields].index(name)]))


def _field_bytes(field: Field) -> int:
    return size_of(field[1]) * (field[2] if len(field) > 2 else 1)


def _staggered(offset: int, lines: int) -> int:
    """The next offset that lies this many cache lines into a page. A table's first rows are its
    busiest, and if all began a page, they would push each other out of one set of the cache."""
    return offset + (64 * lines - offset) % 4096


CAPTURES_OFFSET = PAGE_BYTES
NOTES_OFFSET = CAPTURES_OFFSET + MAX_CAPTURES * size_of("capture")
PENDING_OFFSET = _staggered(NOTES_OFFSET + NOTES_BYTES, 24)
CHANNELS_OFFSET = _staggered(PENDING_OFFSET + MAX_PENDING * size_of("pending"), 36)
FAULTS_OFFSET = CHANNELS_OFFSET + MAX_CHANNELS * size_of("channel_counts")
USES_OFFSET = _staggered(FAULTS_OFFSET + MAX_FAULTS * size_of("fault"), 48)
REACHES_OFFSET = USES_OFFSET + MAX_USES * size_of("use")
OBJECT_SITES_OFFSET = REACHES_OFFSET + MAX_REACHES * size_of("reach")
ENDING_OFFSET = OBJECT_SITES_OFFSET + MAX_OBJECT_SITES * size_of("object_site")
AREAS_OFFSET = (ENDING_OFFSET + size_of("ending")) // PAGE_BYTES * PAGE_BYTES + PAGE_BYTES

LAYERS_OFFSET = 4096
SLOTS_OFFSET = PAGE_BYTES
RING_OFFSET = SLOTS_OFFSET + MAX_SLOTS * size_of("slot")
