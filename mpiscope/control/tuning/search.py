"""Compares settings in spite of noise: a race for each cvar, and then a fresh test of the winner.

A race only proposes. Its times are biased by the choice itself, so none of them counts in the test.
"""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mpiscope._wording import count_text, listing
from mpiscope.control.tuning.candidates import Candidates, Setting
from mpiscope.control.tuning.speedup import FEWEST_TIMES, Speedup, speedup
from mpiscope.protocol.tuning import Stage, Trial, TuningState

Settings = tuple[Setting, ...]

_ROUNDS = 4
# A field of this size is cheap to run again, so one outlier need not end a setting's race.
_SMALL_FIELD = 4
_CLEARLY_SLOWER = 1.15
# What a race's winner must gain there, and the least speedup that is ever claimed.
_WORTH_KEEPING, _WORTH_CLAIMING = 1.02, 1.01
# After how many pairs of trials the test looks at its interval.
_LOOKS = (FEWEST_TIMES, 10, 20)


class TrialError(Exception):
    """The program crashed, hung or refused a setting. The message is one or two sentences."""


@dataclass
class Search:
    """Adds its trials, notes and verdict to `state`, and calls `report` after each trial."""

    state: TuningState
    # Runs the program once, in a new launch or not, and gives its time in seconds.
    measure: Callable[[Settings, bool], float]
    # Seconds since the tuning began.
    clock: Callable[[], float]
    # What a trial takes with its overhead, by whether it is relaunched. A guess, until one has run.
    cost_s: dict[bool, float]
    report: Callable[[], None] = lambda: None
    rng: random.Random = field(default_factory=random.Random)

    def __post_init__(self) -> None:
        # How many trials the races leave time for.
        self.kept_trials = 0
        self._spent_s: dict[bool, list[float]] = {False: [], True: []}

    def run(self, cvars: Sequence[Candidates]) -> Settings:
        """The settings that were shown to beat the starting ones, if any were."""
        best: Settings = ()
        relaunch = False
        # Where the budget cannot hold a test, the races may as well show what they can.
        has_room = self.spare_s(all(each.needs_launch for each in cvars), 2 * FEWEST_TIMES + 2) > 0
        self.kept_trials = 2 * FEWEST_TIMES * has_room
        # Once a winner needs a launch, all later trials do.
        for place, candidates in enumerate(sorted(cvars, key=lambda each: each.needs_launch)):
            race = _Race(self, best, candidates, relaunch or candidates.needs_launch)
            if (winner := race.run(races_left=len(cvars) - place)) is not None:
                best, relaunch = (*best, winner), race.relaunch
        if best:
            return best if self._confirm(best, relaunch) else ()
        if any(trial.stage == "search" and trial.settings for trial in self.state.trials):
            self.state.verdict = (
                "No gain: nothing that was tried clearly beat the starting settings."
            )
        else:
            self.state.verdict = "No gain is claimed, since no other setting could be tried."
        return ()

    def spare_s(self, relaunch: bool, trials: int) -> float:
        """What would be left of the budget after so many trials."""
        return self.state.budget_s - self.clock() - trials * self.cost_s[relaunch]

    def trial(
        self, stage: Stage, settings: Settings, relaunch: bool, cvar: str | None = None
    ) -> float | None:
        """Its time, or None if it failed."""
        started_s, time_ns, failure = self.clock(), None, None
        try:
            time_ns = max(round(self.measure(settings, relaunch) * 1e9), 1)
        except TrialError as error:
            failure = str(error)
        else:
            self._spent_s[relaunch].append(self.clock() - started_s)
            self.cost_s[relaunch] = statistics.median(self._spent_s[relaunch])
        words = tuple(f"{each.name}={each.value}" for each in settings)
        self.state.trials.append(Trial(stage, words, relaunch, cvar, time_ns, failure))
        self.report()
        return time_ns

    def _confirm(self, best: Settings, relaunch: bool) -> bool:
        before: list[float] = []
        after: list[float] = []
        pair = [((), before), (best, after)]
        self.rng.shuffle(pair)
        found: Speedup | None = None
        named = listing([f"{each.name}={each.value}" for each in best])
        for look in _LOOKS:
            # A pair that the first look needs may end past the budget.
            while len(after) < look and self.spare_s(relaunch, 2 if found else 0) > 0:
                # In the order ABBA, neither side gains by a drift or by going second.
                pair.reverse()
                for settings, times in pair:
                    if (time_ns := self.trial("confirmation", settings, relaunch)) is None:
                        self.state.verdict = "No gain is claimed, since a closing trial failed."
                        return False
                    times.append(time_ns)
            if len(after) < FEWEST_TIMES:
                lacking_s = math.ceil(-self.spare_s(relaunch, 2 * (FEWEST_TIMES - len(after))))
                self.state.verdict = (
                    f"No gain is claimed: {named} led, but the time ran out before it was measured "
                    f"afresh. Allow at least {lacking_s:,} s more."
                )
                return False
            found = speedup(before, after)
            is_clear = found.low > _WORTH_CLAIMING or found.estimate < _WORTH_KEEPING
            if is_clear or len(after) < look:
                break
        assert found is not None
        self.state.interval = found.low, found.high
        figure = (
            f"{found.estimate:.2f} times as fast as the starting settings (95% interval "
            f"{found.low:.2f} to {found.high:.2f})"
        )
        if found.low <= _WORTH_CLAIMING:
            self.state.verdict = f"No gain was shown: measured afresh, {named} ran {figure}."
            return False
        self.state.speedup, self.state.verdict = found.estimate, f"With {named} it ran {figure}."
        return True


class _Race:
    """Successive halving among one cvar's values. None stands for leaving the cvar as it is."""

    def __init__(
        self, search: Search, base: Settings, candidates: Candidates, relaunch: bool
    ) -> None:
        self._search, self._base, self._name = search, base, candidates.name
        self.relaunch = relaunch
        self._times: dict[Setting | None, list[float]] = {
            each: [] for each in (None, *candidates.settings)
        }
        self._field = list(candidates.settings)

    def run(self, races_left: int) -> Setting | None:
        search = self._search

        def spare_s() -> float:
            return search.spare_s(self.relaunch, 1 + search.kept_trials)

        until_s = search.clock() + spare_s() / races_left
        for number in range(_ROUNDS):
            order: list[Setting | None] = [*self._field]
            search.rng.shuffle(order)
            if not self._reference_has_lost():
                # Nothing can be judged without it, so at the start it goes first.
                order.insert(search.rng.randint(0, len(order)) if number else 0, None)
            elif len(order) == 1 or (len(order) == 2 and number == _ROUNDS - 1):
                break
            for setting in order:
                # A first round may use the time of later races, which matter less.
                if spare_s() < 0 or (number and search.clock() > until_s):
                    self._note_untried()
                    return self._winner()
                if not self._try(setting):
                    search.state.notes.append(
                        f"{self._name} was left out, since the program failed with it unchanged."
                    )
                    return None
            if not self._field:
                return None
            self._drop_losers(number)
        return self._winner()

    def _try(self, setting: Setting | None) -> bool:
        """False if the race cannot go on."""
        settings = self._base if setting is None else (*self._base, setting)
        time_ns = self._search.trial("search", settings, self.relaunch, self._name)
        if time_ns is not None:
            self._times[setting].append(time_ns)
        elif setting is not None:
            self._field.remove(setting)
        return time_ns is not None or setting is not None

    def _note_untried(self) -> None:
        if untried := sum(not self._times[each] for each in self._field):
            self._search.state.notes.append(
                f"There was no time to try {count_text(untried, 'value')} of {self._name}."
            )

    def _score(self, setting: Setting) -> float:
        """The mean of its faster half. What disturbs a run nearly always adds time."""
        times = sorted(self._times[setting])
        return statistics.mean(times[: math.ceil(len(times) / 2)])

    def _drop_losers(self, number: int) -> None:
        self._field.sort(key=self._score)
        if number or len(self._field) > _SMALL_FIELD:
            del self._field[max(math.ceil(len(self._field) / 2), 2) :]
        if number:
            limit = self._score(self._field[0]) * _CLEARLY_SLOWER
            self._field = [each for each in self._field if self._score(each) <= limit]

    def _gains(self, setting: Setting) -> list[float]:
        """Over the reference, in each round that both ran."""
        pairs = zip(self._times[None], self._times[setting], strict=False)
        return [old / new for old, new in pairs]

    def _reference_has_lost(self) -> bool:
        gains = self._gains(self._field[0])
        return len(gains) > 1 and min(gains) > _CLEARLY_SLOWER

    def _winner(self) -> Setting | None:
        measured = [each for each in self._field if self._times[each]]
        if not measured:
            return None
        leader = min(measured, key=self._score)
        gains = self._gains(leader)
        is_steady = sum(gain > 1 for gain in gains) >= 0.75 * len(gains)
        return leader if is_steady and statistics.median(gains) > _WORTH_KEEPING else None
