"""What the recorder and the tool in mpit_tool.c add, as mpiscope.mpit sees it on two ranks."""

import collections
import ctypes
import random
import sys
import threading
import warnings

from mpi4py import MPI
from scenarios import raises, run

from mpiscope import mpit
from mpiscope.mpit import Safety

world = MPI.COMM_WORLD
other = 1 - world.rank
tool = ctypes.CDLL(sys.argv[1])
warnings.simplefilter("ignore", mpit.DropWarning)


def heard(name, action):
    seen = []
    with mpit.event(name).register() as registration:
        registration.set_callback(lambda occurrence, _: seen.append(dict(occurrence.fields)))
        action()
    return seen


def check_each_variable_says_whose_it_is():
    providers = {variable.name: variable.provider for variable in mpit.cvars()}
    assert set(providers.values()) == {"adder", "recorder", MPI.get_vendor()[0]}
    assert [each.name for each in mpit.category("adder").pvars()] == ["adder_barriers"]
    assert [each.name for each in mpit.category("adder").events()] == ["adder_ping"]


def check_added_cvars_are_checked_and_written():
    assert mpit.cvar("adder_limit").read() == 4
    assert mpit.cvar("adder_mode").write("loud") == "loud"
    assert mpit.cvar("adder_label").write("seven77") == "seven77"
    with raises(mpit.InvalidValueError, "at most 7"):
        mpit.cvar("adder_label").write("eight888")
    with raises(mpit.InvalidValueError, "quiet, loud"):
        mpit.cvar("adder_mode").write(2)


def check_handles_on_one_counter_leave_each_other_alone():
    with mpit.PvarSession() as first, mpit.PvarSession() as second:
        one, two = first.bind("adder_barriers"), second.bind("adder_barriers")
        world.Barrier()
        first.start()
        second.start()
        world.Barrier()
        assert one.read_and_reset() == 1
        world.Barrier()
        one.stop()
        world.Barrier()
        assert (one.read(), two.read()) == (1, 3)
        first.free()
        assert two.read() == 3


def check_the_recorders_pvars_are_exact():
    names = ("sent_bytes", "received_bytes", "pending_requests", "mpi_time")
    with mpit.PvarSession() as session:
        sent, received, pending, time = (session.bind(f"mpiscope_{name}") for name in names)
        session.start()
        requests = [world.Irecv(bytearray(100), other), world.Isend(bytes(10 + world.rank), other)]
        assert pending.read() == 2
        MPI.Request.Waitall(requests)
        assert (sent.read(), received.read(), pending.read()) == (10 + world.rank, 10 + other, 0)
        assert time.read() > 0
        with raises(mpit.ReadOnlyError):
            pending.reset()


def check_every_kind_of_send_is_an_event():
    def exchange():
        buffer = bytearray(8)
        world.Sendrecv(b"12", other, 5, buffer, other)
        world.Send(b"lost", MPI.PROC_NULL)
        requests = [world.Send_init(b"123", other, 6), world.Recv_init(buffer, other, 6)]
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        for request in requests:
            request.Free()

    expected = [{"dest": other, "tag": 5, "bytes": 2}, {"dest": other, "tag": 6, "bytes": 3}]
    assert heard("mpiscope_message_sent", exchange) == expected


def check_communicators_and_collectives_are_events():
    made = []
    created = heard("mpiscope_communicator_created", lambda: made.append(world.Split(0, other)))
    assert created == [{"size": 2, "rank": other}]
    entered = heard("mpiscope_collective_entered", lambda: made[0].Bcast(bytearray(1), 0))
    assert entered == [{"ordinal": 1, "size": 2, "root": 1}]


class Model:
    """The standard's rules for one registration."""

    def __init__(self):
        self.callbacks, self.dropped, self.handled, self.log = {}, collections.Counter(), False, []

    def occur(self, source, demands, number):
        fitting = [level for level in sorted(self.callbacks) if level >= demands]
        if not fitting:
            self.dropped[source] += self.handled
            return
        data = self.callbacks[fitting[0]]
        if count := self.dropped.pop(source, 0):
            self.log.append(("dropped", count, source, demands, data))
        self.log.append((number, number / 2, source, demands, data))


def check_delivery_follows_the_model():
    event, names = mpit.event("adder_ping"), ("adder_left", "adder_right")
    kinds = collections.Counter()
    for seed in range(40):
        choose = random.Random(seed)
        pairs = [(event.register(), Model(), []) for _ in range(2)]
        for step in range(60):
            registration, model, log = choose.choice(pairs)
            level, action = Safety(choose.randrange(3)), choose.random()
            if action < 0.15:
                model.callbacks[level] = step
                registration.set_callback(
                    lambda seen, data, log=log: log.append(
                        (*seen.fields.values(), seen.source.name, seen.safety, data)
                    ),
                    level,
                    step,
                )
            elif action < 0.25:
                model.callbacks.pop(level, None)
                registration.set_callback(None, level)
            elif action < 0.35:
                model.handled = True
                registration.set_dropped_handler(
                    lambda count, source, safety, data, log=log: log.append(
                        ("dropped", count, source.name, safety, data)
                    )
                )
            else:
                source, demands = choose.randrange(2), choose.randrange(4)
                tool.raise_ping(source, demands, step)
                for _, each, _ in pairs:
                    each.occur(names[source], demands, step)
        for registration, model, log in pairs:
            registration.free()
            assert log == model.log, f"seed {seed}"
            kinds.update(entry[0] == "dropped" for entry in log)
    assert min(kinds[True], kinds[False]) > 100


def check_threads_lose_no_count_while_callbacks_come_and_go():
    counts = []
    with mpit.event("adder_ping").register() as registration:
        registration.set_dropped_handler(lambda count, *_: counts.append(count))

        def keep_raising():
            for number in range(2000):
                tool.raise_ping(0, Safety.THREAD_SAFE, number)

        threads = [threading.Thread(target=keep_raising) for _ in range(3)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            registration.set_callback(lambda *_: counts.append(1))
            mpit.event("adder_ping").register().free()
            registration.set_callback(None)
        registration.set_callback(lambda *_: counts.append(1))
        tool.raise_ping(0, Safety.THREAD_SAFE, 0)
    assert sum(counts) == 6001


def check_a_second_thread_in_mpi_raises_the_demand():
    demands = []
    with mpit.event("mpiscope_collective_entered").register() as registration:
        registration.set_callback(lambda occurrence, _: demands.append(occurrence.safety))
        world.Barrier()
        thread = threading.Thread(target=world.Barrier)
        thread.start()
        thread.join()
    assert demands == [Safety.MPI_RESTRICTED, Safety.THREAD_SAFE]


def check_the_header_offers_the_same_to_c():
    assert tool.use_the_header() == 0


run(globals())
