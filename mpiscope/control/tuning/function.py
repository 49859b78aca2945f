"""Tunes a function or a cell: on its engines where a write acts at once, and else on copies."""

import contextlib
import json
import logging
import math
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ipyparallel as ipp

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope._wording import listing, shortened
from mpiscope.analysis.mpit.settings import present_values
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.control.job import JobControl
from mpiscope.control.tuning import tuner
from mpiscope.control.tuning.candidates import Candidates, Named, assignments
from mpiscope.control.tuning.launches import Launches
from mpiscope.control.tuning.profile import Profile, read_profile
from mpiscope.control.tuning.search import Settings, TrialError
from mpiscope.launch.mpi.launcher import Launcher
from mpiscope.mpit._vendors import VENDORS
from mpiscope.rank import trials
from mpiscope.recording.snapshot import Snapshot

# A short function is called several times in a trial, for about this long, and its median counts.
_TRIAL_S, _MOST_CALLS = {False: 0.1, True: 0.3}, 15
# A trial counts as hung late, because the restart that follows loses the engines' variables.
_HUNG_FACTOR, _HUNG_S = 20, 10.0
# Guesses at what a trial takes beyond its calls, and the most that a first launch may.
_WRITE_S, _LAUNCH_S, _FIRST_LAUNCH_S = 0.2, 2.0, 60.0
# How long the others may take once the function has raised on one rank.
_AFTER_ERROR_S = 3.0
# How long engines that should be idle may take to answer.
_IDLE_S = 2.0


@dataclass(frozen=True)
class EngineAccess:
    """What a tuning needs of a scope."""

    client: Any
    control: JobControl
    snapshot: Callable[[], Snapshot]
    # Starts a job like the engines'. None where only a batch system, or nobody, knows how.
    launcher: Launcher | None
    # Replaces the engines, and does not carry over these cvars. None if they were attached.
    restart: Callable[[Collection[str]], None] | None
    say: Callable[[str], None]


class _BlockedError(TrialError):
    """The engines have gone, or some never came back from the function."""


class Function:
    """As a context manager, it leaves the engines with the cvars that they had.

    `load` gives an engine what is tuned: it is a `load_` function of `rank/trials.py`, followed by
    its arguments. `check` raises to end the tuning.
    """

    relaunches_first_run = False

    def __init__(
        self,
        engines: EngineAccess,
        load: tuple[Any, ...],
        region: str,
        check: Callable[[], None],
    ) -> None:
        self._engines, self._load, self._region, self._check = engines, load, region, check
        self._size = len(engines.client.ids)
        self.cost_s: dict[bool, float] = {}
        # Each value that a cvar had at the start, with its ranks.
        self._original: dict[str, list[tuple[str, list[int]]]] = {}
        # The cvars that trials have changed, with their present values where those are known.
        self._changed: dict[str, str | None] = {}
        self._notes: list[str] = []
        self._folder: str | None = None
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "Function":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._held, survive("putting cvars back", Error, level=logging.WARNING):
            if len(self._engines.client.ids) == self._size:
                self._engines.client.wait(self._submit(trials.release), _IDLE_S)
                self._write({})
        if self._changed:
            self._engines.say(
                f"The engines are busy or gone, so {listing(list(self._changed))} can be "
                "put back only once they are free. A restart before then keeps the last trial's."
            )

    def first_run(self, timeout_s: float) -> tuple[float, Profile]:
        if not self._engines.client.wait(timeout=_IDLE_S):
            raise Error("The engines are running something. Tune once that has ended.")
        region, earlier = f"{self._region}, profile", self._engines.snapshot()
        try:
            self._call(timeout_s, *self._load)
            self._time_s = self._time_calls(region, 1, timeout_s)
        except TrialError as error:
            blocked = " Some ranks are still in it, or have ended, so the engines need a restart."
            raise Error(
                "What is tuned must succeed under the starting settings, within the tuning's "
                f"time. {error}{blocked * isinstance(error, _BlockedError)}"
            ) from None
        self._engines.control.refresh()
        snapshot, selection = self._engines.snapshot(), Selection(region=region)
        self._profile = read_profile(snapshot, selection, self._time_s)
        self._new_comms_only = _uses_only_new_communicators(earlier, snapshot, selection)
        for name, value, ranks in present_values(snapshot)["name", "value", "ranks"].rows():
            self._original.setdefault(name, []).append((value, ranks))
        self.cost_s[False] = self._calls(False) * self._time_s + _WRITE_S
        self.cost_s[True] = self._calls(True) * self._time_s + _LAUNCH_S
        return self._time_s, self._profile

    def plan(self, cvars: list[Candidates], named: Named, notes: list[str]) -> list[Candidates]:
        self._notes, launcher = notes, self._engines.launcher
        planned = [replace(each, needs_launch=not self._acts_at_once(each)) for each in cvars]
        no_copy = self._save_copy()
        launched = [each.name for each in planned if each.needs_launch]
        if not launched:
            return planned
        if launcher is None:
            obstacle = "mpiscope cannot start a job beside these engines"
        elif any(self._is_of_tool(each.name) for each in planned):
            obstacle = "a new job would lack the tool whose cvar is being tried"
        elif no_copy is not None:
            obstacle = f"what is tuned cannot be copied to a new job ({no_copy.rstrip('.')})"
        else:
            tuner.check_values(launcher.mpi, {name: named.get(name) for name in launched})
            command = [sys.executable, "-P", "-m", "mpi4py", "-m", trials.__name__]
            launches = Launches(launcher, [*command, str(self._folder), str(self._calls(True))])
            self._launches = self._held.enter_context(contextlib.closing(launches))
            return planned
        notes.append(
            f"Left out {listing(launched)}, which would need a launch: {obstacle}. "
            "`mpiscope tune` can try that on a script."
        )
        return [each for each in planned if not each.needs_launch]

    def measure(self, settings: Settings, relaunch: bool) -> float:
        self._check()
        if relaunch:
            return self._measure_copies(assignments(settings))
        cvars = assignments(settings)
        self._write(cvars)
        if pending := [name for name, _ in self._changed.items() - cvars.items()]:
            raise Error(
                f"The tuning cannot go on, since the write to {listing(pending)} is pending. The "
                "ranks must have made the same collectives, and completed them."
            )
        calls = self._calls(False)
        try:
            return self._time_calls(
                self._region, calls, _HUNG_FACTOR * calls * self._time_s + _HUNG_S
            )
        except _BlockedError as error:
            self._recover(settings, error)
            raise

    def _calls(self, relaunch: bool) -> int:
        return min(math.ceil(_TRIAL_S[relaunch] / max(self._time_s, 1e-6)), _MOST_CALLS)

    def _is_of_tool(self, name: str) -> bool:
        return self._profile.cvars[name]["provider"] not in VENDORS

    def _acts_at_once(self, candidates: Candidates) -> bool:
        """MPI_T accepts many writes that the library never looks at, so only known ones count."""
        name, profile = candidates.name, self._profile
        if re.fullmatch(r"coll_tuned_\w+_algorithm", name):
            is_heeded = profile.value("coll_tuned_use_dynamic_rules") == "true"
            return is_heeded and self._new_comms_only and profile.cvars[name]["scope"] != "constant"
        is_algorithm = profile.vendor == "MPICH" and name.endswith("_INTRA_ALGORITHM")
        return is_algorithm or self._is_of_tool(name)

    def _write(self, cvars: Mapping[str, str]) -> None:
        """Gives these cvars their values, and all others those that they had at the start."""
        for name in [name for name in self._changed if name not in cvars]:
            values = self._original.get(name, [])
            done = [self._set(name, v, ranks if values[1:] else None) for v, ranks in values]
            if all(done):
                del self._changed[name]
        for name, value in cvars.items():
            if value != self._changed.get(name, self._profile.value(name)):
                # Noted first, so that it is put back even if the write is interrupted.
                self._changed[name] = None
                try:
                    self._changed[name] = value if self._set(name, value) else None
                except Error as error:
                    raise TrialError(str(error)) from None

    def _set(self, name: str, value: str, ranks: list[int] | None = None) -> bool:
        """False if the write is pending."""
        outcome = self._engines.control.set_cvar(name, value, ranks, try_at_launch=False)
        return outcome.state == "written"

    def _recover(self, settings: Settings, error: TrialError) -> None:
        tried = listing([f"{each.name}={each.value}" for each in settings]) or "no change"
        if self._engines.restart is None:
            raise Error(
                f"The trial with {tried} failed. {error} These engines were attached, so the "
                "tuning cannot restart them and ends here."
            )
        self._engines.restart(list(self._changed))
        self._changed = dict.fromkeys(self._changed)
        self._notes.append(
            f"The engines were restarted after the trial with {tried}, so their variables are gone."
        )
        load = self._load if self._folder is None else (trials.load_copy, self._folder)
        self._call(_FIRST_LAUNCH_S, *load)

    def _save_copy(self) -> str | None:
        """For launches, and for engines that have lost their variables. Else says why not."""
        if (launcher := self._engines.launcher) is None:
            return None
        # Other nodes are likelier to see the recording's file system than this node's /tmp.
        shared = self._engines.snapshot().path.parent if launcher.spans_nodes else None
        folder = self._held.enter_context(tempfile.TemporaryDirectory(None, "mpiscope-", shared))
        try:
            self._call(math.inf, trials.save_copy, folder)
        except TrialError as error:
            return str(error)
        self._folder = folder
        return None

    def _measure_copies(self, cvars: Mapping[str, str]) -> float:
        variables = tuner.environment(self._profile, {**self._profile.given, **cvars})
        self._launches.run(variables, _FIRST_LAUNCH_S + 3 * self.cost_s[True], self._check)
        printed = re.search(r"mpiscope times (\[.*\])", self._launches.output_tail)
        if printed is None:
            raise TrialError("It ended before the function had returned.")
        return float(statistics.median(json.loads(printed[1])))

    def _time_calls(self, region: str, calls: int, timeout_s: float) -> float:
        """The median time of a call on its slowest rank."""
        by_rank = self._call(timeout_s, trials.time_calls, region, calls)
        return float(statistics.median(map(max, zip(*by_rank, strict=True))))

    def _submit(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        client = self._engines.client
        results = [client.direct_view(each).apply_async(function, *args) for each in client.ids]
        for result in results:
            # client.get_result(-1) must still be the user's last request.
            with survive("removing a request from the client's history", ValueError):
                client.history.remove(result.msg_ids[0])
        return results

    def _call(self, timeout_s: float, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Each engine's answer."""
        client = self._engines.client
        if len(client.ids) != self._size or not self._size:
            raise _BlockedError("The engines have ended.")
        results, deadline = self._submit(function, *args), time.monotonic() + timeout_s
        while not client.wait(results, 0.1) and time.monotonic() < deadline:
            self._check()
            if _errors(results):
                deadline = min(deadline, time.monotonic() + _AFTER_ERROR_S)
        errors = _errors(results)
        if len(client.ids) < self._size or any(each.startswith("EngineError") for each in errors):
            raise _BlockedError("The engines ended during it.")
        failure = f"It raised {errors[0].rstrip('.')}." if errors else None
        if not all(result.done() for result in results):
            raise _BlockedError(failure or f"It had not returned after {timeout_s:,.0f} s.")
        if failure:
            raise TrialError(failure)
        return [result.get() for result in results]


def _errors(results: Sequence[Any]) -> list[str]:
    errors = (result.exception() for result in results if result.done())
    return [
        shortened(f"{e.ename}: {e.evalue}" if isinstance(e, ipp.RemoteError) else repr(e), 300)
        for e in errors
        if e is not None
    ]


def _uses_only_new_communicators(earlier: Snapshot, now: Snapshot, selection: Selection) -> bool:
    """Whether the selection's collectives all ran on communicators that it made itself."""
    functions = now.table("functions").filter(family="collective")
    calls = BoundSelection(now, selection).calls(now.records(earlier.now_ns))
    used = set(calls.join(functions, on="function", how="semi")["comm"])
    named = now.table("communicators").filter(name="MPI_COMM_WORLD")
    return bool(used) and used.isdisjoint([*earlier.table("communicators")["comm"], *named["comm"]])
