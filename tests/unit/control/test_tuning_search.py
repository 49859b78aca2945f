"""The tuner's statistics, on a simulated machine that drifts and has outliers."""

import itertools
import math
import random
from collections import Counter

import pytest

from mpiscope.control.tuning.candidates import Candidates, Setting
from mpiscope.control.tuning.search import Search, TrialError
from mpiscope.control.tuning.speedup import speedup
from mpiscope.protocol.tuning import TuningState


class Machine:
    """A run takes 1 s times the factors of its settings, and whatever the machine adds."""

    def __init__(self, factors, seed=0, jitter=0.03, drift=0.02, outliers=0.1, trend=0.0, second=0):
        self.factors, self.rng, self.now_s = factors, random.Random(seed), 0.0
        self.noise, self.level, self.runs = (jitter, drift, outliers, trend, second), 0.0, 0

    def measure(self, settings, relaunch):
        jitter, drift, outliers, trend, second = self.noise
        self.runs += 1
        self.level += self.rng.gauss(trend, drift)
        time_s = math.exp(self.level + self.rng.gauss(0, jitter) + second * (self.runs % 2))
        time_s *= self.rng.uniform(1.5, 5) if self.rng.random() < outliers else 1
        for each in settings:
            if (factor := self.factors[each.name][each.value]) is None:
                self.now_s += 5
                raise TrialError("It hung.")
            time_s *= factor
        self.now_s += time_s
        return time_s

    def tune(self, budget_s=1e6, live=()):
        state = TuningState("it", budget_s)
        cvars = [
            Candidates(name, tuple(Setting(name, value) for value in values), name not in live)
            for name, values in self.factors.items()
        ]
        cost_s = {False: 1.0, True: 1.0}
        best = Search(state, self.measure, lambda: self.now_s, cost_s, rng=self.rng).run(cvars)
        return {each.name: each.value for each in best}, state


QUIET = {"jitter": 0.002, "drift": 0, "outliers": 0}


@pytest.mark.parametrize(
    "noise",
    [
        {},
        {"jitter": 0.3, "drift": 0, "outliers": 0},
        {"drift": 0.1, "outliers": 0.3},
        {"jitter": 0.01, "drift": 0, "trend": -0.03},
        {"jitter": 0.01, "drift": 0, "second": 0.2},
    ],
    ids=["usual", "jitter", "wild", "warming up", "every second run is slow"],
)
def test_settings_that_do_nothing_are_seldom_called_a_gain(noise):
    nothing = {"a": dict.fromkeys("12345", 1), "b": dict.fromkeys("12", 1)}
    tunings = [Machine(nothing, seed, **noise).tune() for seed in range(500)]
    # At 1 in 100, two claims in 20 tunings have a chance below 2%.
    assert sum(bool(best) for best, _ in tunings) <= 5
    assert sum(state.interval is not None for _, state in tunings) > 50
    assert all("No gain" in state.verdict and state.speedup == 1 for b, state in tunings if not b)


def test_a_real_gain_is_found_and_lies_in_its_interval():
    factors = {"a": dict(zip("123456", (1.3, 1, 0.9, 0.5, 0.95, 2), strict=True))}
    tunings = [Machine(factors, seed).tune() for seed in range(200)]
    assert sum(best == {"a": "4"} for best, _ in tunings) >= 170
    intervals = [state.interval for best, state in tunings if best == {"a": "4"}]
    assert sum(low <= 2 <= high for low, high in intervals) >= 0.95 * len(intervals)


def test_losers_are_dropped_early_and_the_winner_is_measured_afresh_in_turns():
    factors = {"a": {str(n): 0.5 + n / 4 for n in range(8)}}
    best, state = Machine(factors, **QUIET).tune()
    assert best == {"a": "0"}
    assert state.speedup == pytest.approx(2, rel=0.01)
    raced = Counter(trial.settings for trial in state.trials if trial.stage == "search")
    assert [raced[(f"a={n}",)] for n in range(8)] == [2, 2, 2, 2, 1, 1, 1, 1]
    turns = "".join("AB"[bool(t.settings)] for t in state.trials if t.stage == "confirmation")
    assert turns in ("ABBAABBAAB", "BAABBAABBA")


def test_winners_add_up_and_what_needs_a_launch_comes_last():
    factors = {"slow": {"1": 0.8}, "idle": {"1": 1}, "quick": {"1": 0.5}}
    best, state = Machine(factors, **QUIET).tune(live=("idle", "quick"))
    assert best == {"quick": "1", "slow": "1"}
    assert state.speedup == pytest.approx(2.5, rel=0.01)
    order = [key for key, _ in itertools.groupby((t.cvar, t.relaunched) for t in state.trials)]
    assert order == [("idle", False), ("quick", False), ("slow", True), (None, True)]


def test_a_setting_that_fails_is_tried_once_and_the_tuning_goes_on():
    best, state = Machine({"a": {"1": None}, "b": {"1": None, "2": 0.5}}, **QUIET).tune()
    assert best == {"b": "2"}
    failed = [(trial.settings, trial.failure) for trial in state.trials if trial.time_ns is None]
    assert failed == [(("a=1",), "It hung."), (("b=1",), "It hung.")]


@pytest.mark.parametrize("budget_s", [0.5, 3, 8, 15, 30])
def test_the_budget_holds_and_a_gain_needs_its_fresh_test(budget_s):
    machine = Machine({"a": {str(n): 0.9 for n in range(30)}}, **QUIET)
    best, state = machine.tune(budget_s)
    assert machine.now_s <= budget_s + 2
    assert bool(best) == (budget_s >= 15)
    assert "There was no time to try" in state.notes[0]
    assert ("time ran out" in state.verdict) == (budget_s in (3, 8))


@pytest.mark.parametrize(("count", "outside"), [(5, 0), (10, 16), (20, 105)])
def test_the_interval_is_that_of_the_published_tables(count, outside):
    """The critical values of Mann and Whitney's U, for 0.005 on one side."""
    rng = random.Random(1)
    before, after = ([rng.uniform(1, 2) for _ in range(count)] for _ in range(2))
    ratios = sorted(old / new for old in before for new in after)
    assert speedup(before, after)[1:] == (ratios[outside], ratios[-1 - outside])
