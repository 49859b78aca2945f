"""The states of a scope, and the restart of its engines."""

import enum
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mpiscope._errors import Error
from mpiscope._log import hint, log
from mpiscope._wording import listing, ranks_text
from mpiscope.analysis.mpit.settings import set_by_user
from mpiscope.collect.client.collector import Collector
from mpiscope.control.job import JobControl
from mpiscope.control.tools import Arrangement
from mpiscope.launch.ipyparallel.cluster import Cluster, Say
from mpiscope.launch.ipyparallel.engines import Engines
from mpiscope.launch.ipyparallel.launchers import LaunchError
from mpiscope.recording.snapshot import Snapshot


class ScopeState(enum.Enum):
    """`restart` leads through RESTARTING to RUNNING or RESTART_FAILED, and `close` to CLOSED."""

    RUNNING = enum.auto()
    RESTARTING = enum.auto()
    # There are no engines. The last ones' settings are kept for the next restart.
    RESTART_FAILED = enum.auto()
    CLOSED = enum.auto()


@dataclass(frozen=True)
class Settings:
    """What a restart carries over: the written cvars, as rows of `set_by_user`, and the stacks."""

    cvars: list[dict[str, Any]]
    stacks: Arrangement


def read_settings(snapshot: Snapshot, generation: int) -> Settings:
    """From the recording, which knows the dashboard's changes and needs no rank to answer."""
    stacks: Arrangement = {}
    for row in snapshot.table("stacks").filter(generation=generation).sort("position").to_dicts():
        layers = stacks.setdefault(row["rank"], [])
        # Position 0 is the recorder.
        layers += [(row["tool"], row["enabled"])] if row["position"] else []
    return Settings(set_by_user(snapshot, at_launch=False).to_dicts(), stacks)


@dataclass
class Lifecycle:
    """Any thread may restart or close, since a blocked cell holds the main one.

    Holding `lock` keeps other threads from doing either meanwhile, and from using the engines.
    """

    # None if the engines were attached.
    cluster: Cluster | None
    collector: Collector
    control: JobControl
    # Gives a generation's settings.
    settings_of: Callable[[int], Settings]
    # Starts engines with these further environment variables.
    launch: Callable[[Cluster, Mapping[str, str]], Engines]
    say: Say

    def __post_init__(self) -> None:
        self.state, self.generation = ScopeState.RUNNING, 0
        self.lock = threading.RLock()
        # The written cvars with which engines last came up, as environment variables.
        self._launched: dict[str, str] = {}

    @property
    def closed(self) -> bool:
        return self.state is ScopeState.CLOSED

    def check_open(self) -> None:
        if self.closed:
            raise Error("This scope is closed. mpiscope.start(n) starts new engines.")

    def wait_for_restart(self) -> None:
        """Returns once no other thread is restarting the engines."""
        if self.state is not ScopeState.RESTARTING:
            return
        if not self.lock.acquire(blocking=False):
            self.say("Waiting for the restart to finish.")
            self.lock.acquire()
        self.lock.release()

    def restart(self, without: Collection[str] = ()) -> None:
        """The written values of the cvars `without` are not carried over."""
        with self.lock:
            self.check_open()
            if self.cluster is None:
                raise Error(
                    "These engines were attached, so mpiscope does not know how to start them. "
                    "Close this scope, restart their cluster, and attach again."
                )
            outcome, self.state = self.state, ScopeState.RESTARTING
            try:
                self.collector.update_info({"restarting": True})
                self.collector.expect_end()
                if outcome is ScopeState.RUNNING:
                    settings = self.settings_of(self.generation)
                    kept = [row for row in settings.cvars if row["name"] not in without]
                    self._settings = Settings(kept, settings.stacks)
                outcome = ScopeState.RESTART_FAILED
                engines = self._replace_with_cvars(self.cluster)
                outcome = ScopeState.RUNNING
                self._restore(engines)
            finally:
                # A signal's handler on this thread may have closed the scope.
                if not self.closed:
                    self.state = outcome
                    self.collector.update_info({"restarting": False})
        self.say(f"Restarted {self.cluster.size} engines. Their variables and imports are gone.")

    def restart_for_page(self, generation: int) -> None:
        """Ignores a request about engines that are gone, as after a double click. Never raises."""
        try:
            with self.lock:
                if generation == self.generation and not self.closed:
                    self.restart()
        except Exception as error:
            log.warning("Failed while restarting for a page", exc_info=True)
            self.say(f"The restart failed. {error}")

    def close(self, clean_up: Callable[[], None]) -> None:
        """Cancels a restart that is under way, and calls `clean_up` unless already closed."""
        if self.cluster is not None:
            # A restart holds the lock for as long as its batch job is queued.
            self.cluster.cancel_start()
        with self.lock:
            if not self.closed:
                self.state = ScopeState.CLOSED
                clean_up()

    def _replace_with_cvars(self, cluster: Cluster) -> Engines:
        """Gives the new engines the written cvars, but for those that keep MPI from starting."""
        rows = [row for row in self._settings.cvars if row["everywhere"]]
        refused = [row for row in rows if row["refused"]]
        untried = [
            row
            for row in rows
            if not row["refused"] and self._launched.get(row["variable"]) != row["value"]
        ]
        known = {v: self._launched[v] for row in rows if (v := row["variable"]) in self._launched}
        try:
            engines = self._replace_engines(
                cluster, known | {row["variable"]: row["value"] for row in untried}
            )
        except LaunchError:
            if not untried:
                raise
            log.warning("The engines did not start with the written cvars", exc_info=True)
            self.say(f"The engines did not start with {_assignments(untried)}. Trying without.")
            engines = self._replace_engines(cluster, known)
            self.say(f"They started without {_assignments(untried)}. {hint()}")
        if refused:
            self.say(f"Left out {_assignments(refused)}, with which MPI does not start.")
        return engines

    def _replace_engines(self, cluster: Cluster, cvars: dict[str, str]) -> Engines:
        cluster.stop_engines()
        self.collector.next_generation()
        self.generation += 1
        try:
            engines = self.launch(cluster, cvars)
        except BaseException:
            cluster.stop_engines()
            raise
        self._launched = cvars
        return engines

    def _restore(self, engines: Engines) -> None:
        """Restores what the launch could not: the stacks, and cvars that differ among ranks."""
        try:
            self.control.tools.restore(engines, self._settings.stacks)
        except Error as error:
            self.say(f"Not all tools could be put back. {error}")
        for row in self._settings.cvars:
            name, value, ranks = row["name"], row["value"], row["ranks"]
            try:
                if not row["everywhere"]:
                    self.control.set_cvar(name, value, ranks)
            except Error as error:
                self.say(f"{name} is no longer {value} on {ranks_text(ranks)}. {error}")


def _assignments(cvars: list[dict[str, Any]]) -> str:
    return listing([f"{row['name']}={row['value']}" for row in cvars])
