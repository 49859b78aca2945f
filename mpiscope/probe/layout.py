"""The shared-memory segment, stated once: the build turns this into C, the relay into NumPy types.

A segment is a header, the notes, the pending operations, the channels, and then one area for each
thread. An area is its own header, the counters of tool layers, the totals, and the ring. Pages cost
nothing until they are touched, so the tables can be generous.
"""

from enum import IntEnum

MAGIC = int.from_bytes(b"mpiscope", "little")
VERSION = 1

PAGE_BYTES = 65536
NOTES_BYTES = 1 << 22
MAX_PENDING = 1 << 16
MAX_CHANNELS = 1 << 18
MAX_AREAS = 256
MAX_TOOLS = 1024
MAX_SLOTS = 1 << 16
MAX_SITES = 1 << 16

# A slot is one row of the totals. Its key is function | context << 16 | site << 32. A slot that
# counts sends by peer has TRAFFIC + the size class as its function, and the peer + 1 as its site.
TRAFFIC = 0xFF00
UNKNOWN_CONTEXT = 0xFFFF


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
        ("pending_used", "u4"),
        ("channels_used", "u4"),
        ("requests", "u8"),
        ("notes_head", "u8"),
        ("lost", "u8", len(Lost)),
        # The relay writes these two.
        ("notes_tail", "u8"),
        ("ticks_per_second", "u8"),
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


NOTES_OFFSET = PAGE_BYTES
PENDING_OFFSET = NOTES_OFFSET + NOTES_BYTES
CHANNELS_OFFSET = PENDING_OFFSET + MAX_PENDING * size_of("pending")
AREAS_OFFSET = CHANNELS_OFFSET + MAX_CHANNELS * size_of("channel_counts")

LAYERS_OFFSET = 4096
SLOTS_OFFSET = PAGE_BYTES
RING_OFFSET = SLOTS_OFFSET + MAX_SLOTS * size_of("slot")
