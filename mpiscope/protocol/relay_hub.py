"""What a relay and the hub say to each other. The contents of a batch are in batch.py."""

import msgspec

from mpiscope.protocol.batch import NumberedColumn
from mpiscope.protocol.client_hub import Forwarded
from mpiscope.protocol.wire import Int31, Int63, Name, Rank, RankCount, RankRange

# A relay has no more batches than this under way, so the hub's queue for it never fills.
WINDOW = 32
# The records a second that the hub takes from several nodes, unless the user sets another rate.
STREAM_RATE = 2_000_000


class WorldPart(msgspec.Struct, frozen=True):
    """`count` spawned processes that were launched as one, of an MPI_COMM_WORLD of `size`."""

    name: Name
    size: RankCount
    count: RankCount


class RankClaim(msgspec.Struct, frozen=True):
    """The process with this segment says that it is `rank` in its MPI_COMM_WORLD."""

    segment: Name
    generation: Int31
    rank: Rank
    spawned: bool = False
    # Of a spawned process. None once an earlier relay has read its notes.
    world: WorldPart | None = None


class RankAssignment(msgspec.Struct):
    """The answer to a claim: the process's rank in the job, or None if it is of another job."""

    segment: str
    rank: int | None
    # Where a dead relay left off.
    position: bytes | None = None
    # Where its MPI_COMM_WORLD begins in the job.
    first_rank: int = 0


class _SpawnQuestion(msgspec.Struct, frozen=True, tag=True):
    # Processes that need the same answer give their question the same name.
    name: Name
    generation: Int31
    time_ns: Int63


class WorldStarted(_SpawnQuestion, frozen=True):
    """Who has spawned the world that begins at `first_rank`? `root` is in the parents' world."""

    first_rank: Rank
    root: Int63 | None
    command: str


class SpawnBegan(_SpawnQuestion, frozen=True):
    """The root has begun a call that spawns. The answer only confirms that the hub knows."""

    call: int
    parents: tuple[RankRange, ...]
    root: Int63
    arguments: str


class SpawnReturned(_SpawnQuestion, frozen=True):
    """A call that spawns has returned. Who are its children?"""

    call: int
    count: RankCount


SpawnQuestion = WorldStarted | SpawnBegan | SpawnReturned


class SpawnRanks(msgspec.Struct):
    """The parents or children that a question asked for. Empty if the hub cannot tell."""

    question: str
    ranks: list[RankRange]


class Ping(msgspec.Struct, tag=True):
    """Measures the clocks, finds lost batches and carries questions. Any ping may be lost."""

    relay: Name
    ticks: int
    # The number of the last batch that was sent.
    sent: int
    claims: list[RankClaim] = []
    # The run's owner started this relay on its own node, before the job and outside it.
    prestarted: bool = False
    questions: list[SpawnQuestion] = []


class TickMapping(msgspec.Struct, frozen=True):
    """The run's time at one tick of a node's counter, and its rate from there on."""

    ticks: int
    time_ns: int
    ns_per_tick: float


class FileGrant(msgspec.Struct, frozen=True):
    """What a relay needs to write chunks into the recording at `path`."""

    path: bytes
    writer: int
    # Whether the hub has found the relay's trial file. None until it has looked.
    shared: bool | None
    job_size: int
    # By column: one of the relay's numbers, and the recording's numbers from there on.
    numbers: dict[NumberedColumn, tuple[int, list[int]]] = {}


class StreamPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a relay is to do with its records."""

    # From one full round to the next it streams at most so many, and only counts the others.
    most_records: int | None = None
    grant: FileGrant | None = None


class Pong(msgspec.Struct, tag=True):
    """`ticks` and `sent` are the ping's, and `mapping` is that of the hub's own node."""

    ticks: int
    sent: int
    acked: int
    now_ns: int
    mapping: TickMapping
    assignments: list[RankAssignment] = []
    spawn_ranks: list[SpawnRanks] = []
    plan: StreamPlan = StreamPlan()


class BatchHeader(msgspec.Struct, tag=True):
    """The frames after this one are a batch. A relay counts its batches from 1."""

    relay: Name
    number: int


class Ack(msgspec.Struct, tag=True):
    """The hub has all batches up to this one."""

    number: int
    plan: StreamPlan = StreamPlan()
    # Whether a page shows the run, so that quick rounds are worth their cost.
    viewed: bool = False


decode_from_relay = msgspec.msgpack.Decoder(Ping | BatchHeader).decode
decode_from_hub = msgspec.msgpack.Decoder(Pong | Ack | Forwarded).decode
