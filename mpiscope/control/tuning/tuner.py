"""The course of a tuning, whatever is tuned: a profile, a search and the result."""

import numbers
import shlex
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from mpiscope._errors import Error
from mpiscope.control.tuning import candidates
from mpiscope.control.tuning.candidates import Candidates, Named
from mpiscope.control.tuning.profile import Profile
from mpiscope.control.tuning.search import Search, Settings
from mpiscope.launch.mpi.library import Mpi
from mpiscope.launch.mpi.variables import cvar_environment
from mpiscope.mpit._vendors import VENDORS, environment_names
from mpiscope.protocol.tuning import Trial, TuningState

DEFAULT_SECONDS = 300
_ROUNDING = (
    "Another reduction algorithm adds in another order, which can change the last bits of a "
    "floating-point result."
)


class Subject(Protocol):
    """What is tuned."""

    # Set by `first_run`: as `Search.cost_s`.
    cost_s: dict[bool, float]
    relaunches_first_run: bool

    def first_run(self, timeout_s: float) -> tuple[float, Profile]:
        """Its time under the starting settings, and its profile. Raises `Error` if it fails."""

    def plan(self, cvars: list[Candidates], named: Named, notes: list[str]) -> list[Candidates]:
        """Says which cvars need a launch, and leaves out with a note those that it cannot try."""

    def measure(self, settings: Settings, relaunch: bool) -> float:
        """As `Search.measure`. Raises `TrialError` if it fails."""


def check_seconds(seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 < seconds < 1e9:
        raise Error(f"A tuning's time must be seconds above zero, such as 60, not {seconds!r:.80}.")
    return float(seconds)


def check_values(mpi: Mpi, named: Named, tools: list[str] | None = None) -> None:
    """Raises if the library would refuse a name or a value at launch."""
    lists = {name: values for name, values in named.items() if values}
    # Each question starts a process, so it takes one value of every cvar.
    for index in range(max(map(len, lists.values()), default=0)):
        cvars = {name: values[index] for name, values in lists.items() if values[index:]}
        cvar_environment(mpi, cvars, tools or ())


def environment(profile: Profile, cvars: Mapping[str, str]) -> dict[str, str]:
    """What sets these cvars at launch."""

    def variable(name: str) -> str:
        row = profile.cvars.get(name, {})
        return environment_names(row.get("provider", ""), name, row.get("description"))[0]

    return {variable(name): value for name, value in cvars.items()}


def tune(
    subject: Subject, named: Named | None, state: TuningState, publish: Callable[[], None]
) -> None:
    """Fills in `state`, and calls `publish` at each change. An error becomes its verdict too."""
    started_s = time.monotonic()

    def clock() -> float:
        return time.monotonic() - started_s

    def report() -> None:
        state.elapsed_s = clock()
        publish()

    try:
        report()
        time_s, profile = subject.first_run(state.budget_s)
        time_ns = max(round(time_s * 1e9), 1)
        state.trials.append(Trial("profile", (), subject.relaunches_first_run, time_ns=time_ns))
        report()
        if chosen := candidates.choose(profile, named):
            search = Search(state, subject.measure, clock, subject.cost_s, report)
            _adopt(state, profile, search.run(subject.plan(chosen, named or {}, state.notes)))
        else:
            state.verdict = f"No gain is claimed, since there is nothing to try: {_why(named)}"
    except Error as error:
        state.verdict = str(error)
        raise
    finally:
        state.verdict = state.verdict or "The tuning was stopped, so it claims no gain."
        report()


def _why(named: Named | None) -> str:
    if named is not None:
        return "the values that were named are in force already."
    return (
        f"no calls that take {candidates.LEAST_SHARE:.0%} of the time have a choice of algorithms, "
        "or sizes near an eager limit. Name the cvars to try."
    )


def _adopt(state: TuningState, profile: Profile, best: Settings) -> None:
    if not best:
        return
    state.cvars = candidates.assignments(best)
    # The gain was measured on top of what the user had set.
    variables = environment(profile, {**profile.given, **state.cvars})
    state.exports = "".join(f"export {name}={shlex.quote(v)}\n" for name, v in variables.items())
    of_library = (each.name for each in best if profile.cvars[each.name]["provider"] in VENDORS)
    if any(map(candidates.changes_rounding, of_library)):
        state.notes.append(_ROUNDING)
