"""What the ranks of `pytest --mpiscope` and their server tell each other. Each question has one
answer, and a rank waits for it."""

import msgspec

# Holds the path of the server's socket.
SERVER_VARIABLE = "MPISCOPE_TEST_SERVER"
PHASES = ("setup", "call", "teardown")


class PhaseEnded(msgspec.Struct, frozen=True, tag=True):
    """The answer is a `Verdict`, once the other ranks have got as far."""

    rank: int
    test: str
    phase: str
    failure: str | None
    # The rank's MPI calls so far.
    calls: int


class CountTraffic(msgspec.Struct, frozen=True, tag=True):
    """The answer is `Totals`."""

    rank: int


class Verdict(msgspec.Struct, frozen=True, tag=True):
    errors: list[str] = []
    # The server has said why the run cannot go on.
    must_exit: bool = False


class Traffic(msgspec.Struct, frozen=True):
    """One rank's MPI calls by function, its collective calls, and the messages that it sent."""

    calls: dict[str, int]
    collectives: int
    messages: int
    sent_bytes: int


class Totals(msgspec.Struct, frozen=True, tag=True):
    """Since the run's start. `gaps` say why they are incomplete."""

    traffic: Traffic
    gaps: list[str]


decode_question = msgspec.json.Decoder(PhaseEnded | CountTraffic).decode
