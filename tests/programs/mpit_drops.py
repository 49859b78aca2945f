"""The rules for dropped events, on rank 0 of two. The argument is the event: ours or MPICH's."""

import sys
import warnings

from mpi4py import MPI
from scenarios import raises, run

from mpiscope import mpit
from mpiscope.mpit import Safety

world = MPI.COMM_WORLD
NAME = sys.argv[1]


def cause(count):
    """One message is sent, and its echo is unexpected. Both events demand MPI_RESTRICTED."""
    for _ in range(count):
        world.Send(b"x", 1)
        world.Probe(1)
        world.Recv(bytearray(1), 1)


class Listener:
    def __init__(self):
        self.log = []
        self.registration = mpit.event(NAME).register()
        self.registration.set_dropped_handler(
            lambda count, source, safety, data: self.log.append(("dropped", count, data))
        )

    def listen(self, safety, data):
        with warnings.catch_warnings(record=True, action="always") as caught:
            self.registration.set_callback(lambda _, data: self.log.append(data), safety, data)
        return [warning.category for warning in caught]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.registration.free()


def check_a_callback_at_none_hears_nothing_and_is_warned():
    with Listener() as listener:
        assert listener.listen(Safety.NONE, "none") == [mpit.DropWarning]
        cause(5)
    assert listener.log == []


def check_the_handler_waits_for_a_callback_that_qualifies():
    with Listener() as listener:
        listener.listen(Safety.NONE, "none")
        cause(5)
        assert listener.listen(Safety.THREAD_SAFE, "safe") == []
        assert listener.log == []
        cause(2)
    assert listener.log == [("dropped", 5, "safe"), "safe", "safe"]


def check_one_counter_serves_all_levels():
    with Listener() as listener:
        cause(2)
        listener.listen(Safety.NONE, "none")
        cause(3)
        listener.listen(Safety.MPI_RESTRICTED, "restricted")
        cause(1)
        listener.registration.set_callback(None, Safety.MPI_RESTRICTED)
        cause(4)
        listener.listen(Safety.THREAD_SAFE, "safe")
        cause(1)
    assert listener.log == [
        ("dropped", 5, "restricted"),
        "restricted",
        ("dropped", 4, "safe"),
        "safe",
    ]


def check_the_lowest_callback_that_qualifies_runs():
    with Listener() as listener:
        listener.listen(Safety.THREAD_SAFE, "safe")
        cause(1)
        listener.listen(Safety.MPI_RESTRICTED, "restricted")
        cause(1)
    assert listener.log == ["safe", "restricted"]


def check_registrations_count_apart():
    with Listener() as deaf, Listener() as hearing:
        deaf.listen(Safety.NONE, "none")
        hearing.listen(Safety.THREAD_SAFE, "safe")
        cause(3)
        deaf.listen(Safety.THREAD_SAFE, "late")
        cause(1)
    cause(1)
    assert (deaf.log, hearing.log) == ([("dropped", 3, "late"), "late"], ["safe"] * 4)


def check_an_occurrence_has_its_source_time_and_demand():
    seen = []
    with Listener() as listener:
        listener.registration.set_callback(lambda occurrence, _: seen.append(occurrence))
        cause(1)
    (occurrence,) = seen
    assert occurrence.safety is Safety.MPI_RESTRICTED
    assert occurrence.source in mpit.sources()
    assert occurrence.ticks <= occurrence.source.ticks()
    assert next(iter(occurrence.fields.values())) == 1


def check_python_is_refused_at_async_signal_safe():
    with Listener() as listener, raises(mpit.UnsafeError, "ASYNC_SIGNAL_SAFE"):
        listener.listen(Safety.ASYNC_SIGNAL_SAFE, None)


if world.rank == 0:
    run(globals())
    world.Send(b".", 1)
else:
    message = bytearray(1)
    while world.Recv(message, 0) or message == b"x":
        world.Send(message, 0)
