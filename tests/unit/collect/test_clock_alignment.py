"""A node's clock against a simulated hub's, with drift, lopsided delays and a cut link."""

import random

import numpy as np
import pytest

from mpiscope.collect import clock
from mpiscope.collect.relay import uplink
from mpiscope.collect.relay.alignment import Alignment, Exchange
from mpiscope.protocol import relay_hub, wire

NS_PER_TICK = 0.4
SECOND = 10**9


class Node:
    """Its counter is `drift` faster than it believes, and began days before the run."""

    def __init__(self, seed, drift):
        self._random, self._drift = random.Random(seed), drift

    def ticks(self, true_ns):
        return 10**15 + int(true_ns / NS_PER_TICK * (1 + self._drift))

    def exchange(self, true_ns):
        up_ns = 80_000 + self._random.expovariate(1 / 40_000)
        down_ns = 20_000 + self._random.expovariate(1 / 10_000)
        if self._random.random() < 0.1:  # The hub is busy.
            up_ns += 50e6
        back_ns = true_ns + up_ns + down_ns
        return Exchange(self.ticks(true_ns), int(true_ns + up_ns), self.ticks(back_ns)), back_ns


@pytest.mark.parametrize(("seed", "drift"), list(enumerate([0, 3e-6, 90e-6, -150e-6])))
def test_times_are_within_what_is_stated_and_in_the_end_within_the_round_trip(seed, drift):
    node = Node(seed, drift)
    alignment = Alignment(NS_PER_TICK, node.exchange(SECOND)[0])
    alignment.cover(node.ticks(0))
    stated, converted = [], {}
    for second in [*range(2, 100, 2), *range(130, 300, 2)]:
        exchange, now_ns = node.exchange(second * SECOND)
        alignment.add(exchange, exchange.received_ticks)
        stated += filter(None, [alignment.new_uncertainty(node.ticks(now_ns + SECOND))])
        converted[now_ns] = alignment.clock.time_ns(node.ticks(now_ns))

    true_ns = np.linspace(0, 299 * SECOND, 3000)
    ticks = np.array([node.ticks(each) for each in true_ns], np.uint64)
    times_ns = alignment.clock.times_ns(ticks)
    since_ns, uncertainty_ns = np.array(stated).T
    rows = np.maximum(np.searchsorted(since_ns, times_ns, side="right") - 1, 0)
    assert (abs(times_ns - true_ns) <= uncertainty_ns[rows]).all()
    # Uncorrected, the largest drift would be 45 ms by now. The shortest round trip is 0.1 ms.
    assert abs(times_ns - true_ns)[-300:].max() < 100_000
    assert uncertainty_ns[-1] < 200_000
    assert (np.diff(times_ns) > 0).all()
    assert times_ns.tolist() == [alignment.clock.time_ns(int(each)) for each in ticks]
    assert converted == {ns: alignment.clock.time_ns(node.ticks(ns)) for ns in converted}


def test_a_clock_that_changes_pace_is_followed():
    node = Node(1, 0)

    def ticks(true_ns):
        return node.ticks(true_ns + max(true_ns - 100 * SECOND, 0) * 400e-6)

    def exchange(true_ns):
        return Exchange(ticks(true_ns - 50_000), true_ns, ticks(true_ns + 50_000))

    alignment = Alignment(NS_PER_TICK, exchange(0))
    for true_ns in range(2 * SECOND, 200 * SECOND, 2 * SECOND):
        alignment.add(exchange(true_ns), ticks(true_ns + 50_000))
    error_ns = abs(alignment.clock.time_ns(ticks(true_ns)) - true_ns)
    assert error_ns <= alignment.error_ns(ticks(true_ns)) < 100_000


class LateHub:
    """A relay's socket to a hub that begins to answer at `start_ms`. A tick is a nanosecond."""

    is_local = False
    mapping = relay_hub.TickMapping(0, 0, 1.0)

    def __init__(self, start_ms, each_way_ms):
        self._start_ms, self._each_way_ms = start_ms, each_way_ms
        self.now_ms, self._pongs = 0, []

    def finish_connecting(self):
        return False

    def send(self, data):
        ping = relay_hub.decode_from_relay(data)
        read_ms = max(self.now_ms + self._each_way_ms, self._start_ms)
        pong = relay_hub.Pong(ping.ticks, 0, 0, read_ms * 10**6, self.mapping)
        self._pongs.append((read_ms + self._each_way_ms, wire.encode(pong)))

    def receive(self):
        while self._pongs and self._pongs[0][0] <= self.now_ms:
            yield self._pongs.pop(0)[1]


@pytest.mark.parametrize(("start_ms", "each_way_ms"), [(0, 1), (2600, 1), (2600, 300)])
def test_pings_that_waited_for_the_hub_to_start_do_not_set_the_clock(
    monkeypatch, start_ms, each_way_ms
):
    hub = LateHub(start_ms, each_way_ms)
    monkeypatch.setattr(clock, "_sample", lambda: (hub.now_ms * 10**6, 0))
    monkeypatch.setattr(uplink, "calibrate", lambda: hub.mapping)
    link = uplink.Uplink(hub, 0.0)
    while link.clock is None and hub.now_ms < 20_000:
        hub.now_ms += 1
        link.step(hub.now_ms / 1000)
    assert link.clock.now_ns() == hub.now_ms * 10**6
    assert link.alignment.error_ns(hub.now_ms * 10**6) < 1.1 * each_way_ms * 10**6
