"""Keeps another node's clock in step with the hub's, and bounds what error is left.

The hub read its clock between a ping's departure and the answer's arrival, however unequal the two
ways were. So each exchange bounds the time, and each pair of them bounds the rate.
"""

import math
from typing import NamedTuple

from mpiscope.collect.clock import Clock
from mpiscope.protocol.relay_hub import TickMapping

# How far the rates of two nodes' clocks may differ, until exchanges have measured it.
_DRIFT = 200e-6
# How far a rate may stray, with the temperature, over the exchanges that are kept.
_WANDER = 1e-6
_KEPT_EXCHANGES = 32
_SHORTEST_SLEW_NS = 2e9
# A correction changes the length of a call by no more than this.
_STEEPEST_SLEW = 1e-3
# A rank's core may read its counter a little ahead of ours.
_AHEAD_NS = 1e6


class Exchange(NamedTuple):
    """A ping and its pong."""

    sent_ticks: int
    hub_ns: int
    received_ticks: int


class Alignment:
    """`ns_per_tick` is the rate by this node's own clock."""

    def __init__(self, ns_per_tick: float, first: Exchange) -> None:
        self._own_rate = ns_per_tick
        self._exchanges = [first]
        self._slowest, self._fastest = ns_per_tick * (1 - _DRIFT), ns_per_tick * (1 + _DRIFT)
        middle = (first.sent_ticks + first.received_ticks) // 2
        self.clock = Clock(TickMapping(middle, first.hub_ns, ns_per_tick))
        self._worst_ns = 0
        self._stated_ns = self._checked_ns = 0

    def add(self, exchange: Exchange, now_ticks: int) -> None:
        self._exchanges = [*self._exchanges[1 - _KEPT_EXCHANGES :], exchange]
        self._bound_rate()
        self._worst_ns = max(self._worst_ns, self.error_ns(now_ticks))
        self._steer(now_ticks + int(_AHEAD_NS / self._own_rate))

    def _bound_rate(self) -> None:
        """Pairs the new exchange with each earlier one, back to where the clock changed pace."""
        *earlier, new = self._exchanges
        slowest, fastest = 0.0, math.inf
        for index, old in reversed(list(enumerate(earlier))):
            passed_ns = new.hub_ns - old.hub_ns
            least = passed_ns / (new.received_ticks - old.sent_ticks) * (1 - _WANDER)
            most = passed_ns / max(new.sent_ticks - old.received_ticks, 1) * (1 + _WANDER)
            if least > fastest or most < slowest:
                del self._exchanges[: index + 1]
                break
            slowest, fastest = max(slowest, least), min(fastest, most)
        # What was known before still counts, for a little less each time.
        known = self._slowest * (1 - _WANDER), self._fastest * (1 + _WANDER)
        if known[0] <= fastest and slowest <= known[1]:
            slowest, fastest = max(slowest, known[0]), min(fastest, known[1])
        self._slowest, self._fastest = slowest, fastest

    def _bounds_ns(self, ticks: int) -> tuple[float, float]:
        earliest, latest = -math.inf, math.inf
        for sent, hub_ns, received in self._exchanges:
            since = ticks - received
            earliest = max(earliest, hub_ns + min(since * self._slowest, since * self._fastest))
            since = ticks - sent
            latest = min(latest, hub_ns + max(since * self._slowest, since * self._fastest))
        return earliest, latest

    def error_ns(self, ticks: int) -> int:
        """The most by which the clock can be wrong at that tick."""
        time_ns = self.clock.time_ns(ticks)
        return math.ceil(max(abs(time_ns - bound) for bound in self._bounds_ns(ticks)))

    def _steer(self, ticks: int) -> None:
        """Slews the clock to the middle of the bounds, and on from there at the likeliest rate."""
        rate = (self._slowest + self._fastest) / 2
        behind_ns = sum(self._bounds_ns(ticks)) / 2 - self.clock.time_ns(ticks)
        slew_ticks = int(max(_SHORTEST_SLEW_NS, abs(behind_ns) / _STEEPEST_SLEW) / rate)
        self.clock.change_rate(ticks, rate + behind_ns / slew_ticks)
        self.clock.change_rate(ticks + slew_ticks, rate)

    def cover(self, ticks: int) -> None:
        """Has the next uncertainty hold from this earlier tick on, at which a rank began."""
        self._worst_ns = max(self._worst_ns, self.error_ns(ticks))
        self._checked_ns = min(self._checked_ns or 2**62, self.clock.time_ns(ticks))
        self._stated_ns = 0

    def new_uncertainty(self, now_ticks: int) -> tuple[int, int] | None:
        """A time, and the uncertainty from then until now. None if the last one still holds."""
        now_ns, error_ns = self.clock.time_ns(now_ticks), self.error_ns(now_ticks)
        worst_ns, self._worst_ns = max(self._worst_ns, error_ns), error_ns
        since_ns, self._checked_ns = self._checked_ns or now_ns, now_ns
        if self._stated_ns / 2 < worst_ns <= self._stated_ns:
            return None
        # With room to spare, so that most rounds need no row.
        self._stated_ns = worst_ns * 5 // 4
        return since_ns, self._stated_ns
