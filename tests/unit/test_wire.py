"""A real hub on loopback: whom it lets in, what it lets them say, and nonsense."""

import concurrent.futures
import contextlib
import itertools
import os
import random
import socket
import warnings

import msgspec
import numpy as np
import pytest
import zmq

import mpiscope
from mpiscope import _log
from mpiscope.collect.client.collector import Collector
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.collect.relay.batch_builder import pack
from mpiscope.collect.relay.hub_socket import dial
from mpiscope.protocol import wire
from mpiscope.protocol.batch import Batch, CommDefinition, SiteDefinition
from mpiscope.protocol.client_hub import RunCommand, Stop, Sync, Update
from mpiscope.protocol.relay_hub import BatchHeader, Ping, RankClaim, decode_from_hub
from mpiscope.recording.schema import TABLES

ROUNDS = int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "150"))
SEED = int(os.environ.get("MPISCOPE_FUZZ_SEED", "1"))
ODD = [None, -1, 0, 2**31, 2**63, -(2**63), 1e308, float("nan"), "", "O", "\0", b"\1" * 7, [], {}]
ODD += [[[]], [None], {"a": [1]}, ["x", 1], [2**40] * 3, True, "functions", "S5"]

_numbers = itertools.count(2)


class FakeRelay:
    def __init__(self, dealer, name=None):
        self.socket, self.name, self.sent = dealer, name or f"node {next(_numbers)}", 0
        dealer.setsockopt(zmq.SNDTIMEO, 30_000)
        dealer.setsockopt(zmq.RCVTIMEO, 30_000)

    def ping(self):
        """Gives the hub's answer, past those to earlier messages."""
        ticks = next(_numbers)
        self.socket.send(wire.encode(Ping(self.name, ticks, self.sent)))
        while getattr(answer := decode_from_hub(self.socket.recv()), "ticks", None) != ticks:
            pass
        return answer

    def send(self, data, number=None):
        self.sent = number or self.sent + 1
        self.socket.send_multipart([wire.encode(BatchHeader(self.name, self.sent)), data])


def start_hub(path):
    return contextlib.closing(Collector(path, {}, 1, 10**9, "127.0.0.1"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("recording")


@pytest.fixture(scope="module")
def collector(path):
    with start_hub(path) as made:
        made.wait_until_ready()
        yield made


@pytest.fixture
def dealer(collector):
    with dial(collector.ticket.remote, "127.0.0.1") as made:
        yield made


def batch(seq=0):
    """One call of rank 0, with all that goes with it."""
    who = {"generation": 0, "rank": 0}
    call = {name: np.zeros(1, np.int64) for name in TABLES["records"].columns}
    call |= {"seq": np.array([seq]), "repeats": np.array([1]), "site": np.array([1])}
    return Batch(
        sites=[SiteDefinition("app.py", 3, "main", "comm.Barrier()")],
        contexts=[["step"]],
        comms=[CommDefinition(1, 0, 7, "MPI_COMM_WORLD", members=[(0, 1, 1)])],
        appended={
            "records": pack([call]),
            "activity": pack([[who | {"time_ns": 1, "calls": 1, "mpi_ns": 1, "idle_ns": 0}]]),
            "catalog": pack([[{"kind": "cvar", "name": "a", "choices": ["b"]}]]),
        },
        latest={"ranks": pack([[who | {"state": "finished", "site": 1, "cpus": [0]}]])},
        positions={"segment": b"position"},
        last=True,
    )


def kept(collector, path):
    collector.update_info({"committed": True})
    with warnings.catch_warnings(action="ignore"):
        return mpiscope.open(path)._snapshot().records()["seq"].sort().to_list()


def test_only_the_holder_of_the_runs_key_gets_in_and_only_to_the_runs_hub(collector):
    remote = collector.ticket.remote
    public, secret = (key.decode() for key in zmq.curve_keypair())
    stranger = dial(
        msgspec.structs.replace(remote, public_key=public, secret_key=secret), "127.0.0.1"
    )
    misled = dial(msgspec.structs.replace(remote, hub_key=public), "127.0.0.1")
    plain = zmq.Context.instance().socket(zmq.DEALER)
    plain.setsockopt(zmq.IMMEDIATE, 1)
    plain.connect(f"tcp://127.0.0.1:{remote.port}")
    for refused in (stranger, misled, plain):
        with refused, refused.get_monitor_socket() as monitor:
            # It may have been refused before the monitor was there.
            refused.connect(f"tcp://localhost:{remote.port}")
            events = []
            while zmq.EVENT_DISCONNECTED not in events:
                assert monitor.poll(30_000)
                events.append(int.from_bytes(monitor.recv_multipart()[0][:2], "little"))
            assert zmq.EVENT_HANDSHAKE_SUCCEEDED not in events
            assert not refused.poll(0, zmq.POLLOUT)
            refused.disable_monitor()
    with dial(remote, "127.0.0.1") as admitted:
        assert FakeRelay(admitted).ping().acked == 0


def test_the_network_takes_no_clients_requests(collector, dealer, path):
    relay = FakeRelay(dealer)
    for request in (Update({"command": ["forged"]}), Stop()):
        dealer.send(wire.encode(request))
    relay.ping()
    relay.send(wire.encode(batch(1)))
    assert relay.ping().acked == 1
    assert kept(collector, path).count(1) == 1
    assert "command" not in mpiscope.open(path).info()


def test_an_oversized_frame_costs_only_its_connection(collector, dealer, path):
    relay = FakeRelay(dealer)
    relay.ping()
    with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        relay.send(bytes(wire.LONGEST_FRAME + 1))
        assert monitor.poll(30_000)
        dealer.disable_monitor()
    with dial(collector.ticket.remote, "127.0.0.1") as relay.socket:
        assert relay.ping().acked == 0
        relay.send(wire.encode(batch(2)), 1)
        assert relay.ping().acked == 1
    assert kept(collector, path).count(2) == 1


def test_a_killed_hub_is_replaced_under_its_clients_and_relays(tmp_path):
    with start_hub(tmp_path) as collector, dial(collector.ticket.remote, "127.0.0.1") as dealer:
        # As the dashboard has it.
        client = HubClient(collector.client_address)
        relay, recording = FakeRelay(dealer), mpiscope.open(tmp_path)
        dealer.send(wire.encode(Ping(relay.name, 0, 0, [RankClaim("segment", 0, 0)])))
        relay.send(wire.encode(msgspec.structs.replace(batch(3), last=False)))
        assert relay.ping().acked == 1
        # The relay answers neither request, so both are open at the kill.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            command = pool.submit(client.ask, RunCommand("name", {}, [0], 60), 60)
            assert isinstance(decode_from_hub(dealer.recv()), RunCommand)
            sync = pool.submit(client.ask, Sync(60), 60)
            assert isinstance(decode_from_hub(dealer.recv()), Sync)
            collector._hub.kill()
            with pytest.raises(mpiscope.Error, match="may or may not have done"):
                command.result()
            assert recording._snapshot().live
            collector.update_info({"restarted": True})
            # The dealer may not have seen its old connection end yet.
            with dial(collector.ticket.remote, "127.0.0.1") as again:
                relay = FakeRelay(again, relay.name)
                assert relay.ping().acked == 1
                relay.send(wire.encode(batch(4)), 2)
                assert sync.result().silent == []
        assert kept(collector, tmp_path) == [3, 4]


def spoil(chance, message):
    """Its bytes with some changed, or with one of its values or names replaced."""
    data = bytearray(wire.encode(message))
    if chance.random() < 0.25:
        for _ in range(chance.randint(1, 4)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        return bytes(data[: chance.choice([None, chance.randrange(len(data))])])
    tree, places = msgspec.msgpack.decode(data), []
    unvisited = [tree]
    while unvisited:
        parent = unvisited.pop()
        for key in list(parent) if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            unvisited += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = chance.choice(places)
    if isinstance(parent, dict) and chance.random() < 0.3:
        parent[chance.choice([*TABLES, "rank", ""])] = parent.pop(key)
    elif isinstance(parent[key], bytes) and chance.random() < 0.7:
        parent[key] = chance.randbytes(len(parent[key]))
    else:
        parent[key] = chance.choice(ODD)
    return msgspec.msgpack.encode(tree)


def test_no_message_harms_the_hub_or_another_nodes_calls(tmp_path):
    chance = random.Random(SEED)
    with start_hub(tmp_path) as collector, dial(collector.ticket.remote, "127.0.0.1") as dealer:
        for _ in range(ROUNDS):
            with socket.create_connection(("127.0.0.1", collector.ticket.remote.port)) as raw:
                greeting = chance.choice([b"", b"\xff" + bytes(8) + b"\x7f\3"])
                raw.send(greeting + chance.randbytes(200))
            relay = FakeRelay(dealer)
            relay.ping()
            dealer.send(spoil(chance, Ping(relay.name, 0, 0, [RankClaim("s", 0, 0)])))
            for _ in range(2):
                relay.send(spoil(chance, batch()))
        sound = FakeRelay(dealer)
        sound.ping()
        sound.send(wire.encode(batch(123_456)))
        assert sound.ping().acked == 1
    assert 123_456 in kept(collector, tmp_path)
    assert collector._hub.returncode == 0


@pytest.mark.parametrize("address", ["203.0.113.1", "lo:99999", "tcp://lo:1", 7000])
def test_an_address_that_cannot_work_is_refused_with_the_fix(tmp_path, address):
    with pytest.raises(mpiscope.Error, match="--hub-address"):
        Collector(tmp_path, {}, 1, 10**9, address)


def test_a_crash_of_the_hub_is_in_the_log_to_which_the_error_points(tmp_path, capfd):
    with contextlib.closing(Collector(tmp_path, {}, 1, "no number")) as collector:
        assert collector.listens_on is None
        with pytest.raises(mpiscope.Error, match="does not answer") as raised:
            collector.wait_until_ready()
    assert str(_log.path()) in str(raised.value)
    for text in (_log.path().read_text(), capfd.readouterr().err):
        assert "TypeError" in text
