"""An ipyparallel cluster of our own, whose engines are the ranks of one job."""

import contextlib
import difflib
import logging
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ipyparallel as ipp
import psutil
from ipyparallel.cluster import launcher as launchers
from traitlets import TraitError

from mpiscope._errors import Error
from mpiscope.launch.launcher import Launcher
from mpiscope.launch.warden import Warden
from mpiscope.recording.codes import THREAD_LEVELS

_SHUTDOWN_S = 5
_CONTROLLER_S = 30
_OUTPUT_LINES = 40


class _EngineSet(launchers.MPIEngineSetLauncher):  # type: ignore[misc]
    """Leaves out ipyparallel's --mpi flag, which would always initialize MPI."""

    @property
    def program(self) -> Any:
        return self.engine_cmd


class Cluster:
    """Making one only checks the settings. The controller and `client` outlive their engines."""

    def __init__(
        self,
        launcher: Launcher,
        init: bool,
        thread_level: str | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        assert launcher.size is not None
        self.size = launcher.size
        self.init = init
        self.client: Any = None
        self._launcher = launcher
        self._environment = {**launcher.environment, **_thread_environment(thread_level, init)}
        self._cluster = _configure(self.size, options)
        self._warden: Warden | None = None

    @property
    def command(self) -> list[str]:
        return self._launcher.command_for(self._configured_launcher().engine_cmd)

    def start_engines(self, environment: Mapping[str, str]) -> None:
        """Launch engines with these further variables, and wait until all have registered."""
        if self._warden is None:
            self._warden = Warden()
            self._start_controller(self._warden)
        configured = self._configured_launcher()
        options: dict[str, Any] = {
            "environment": {**configured.environment, **self._environment, **environment},
            "engine_args": [*configured.engine_args, *(["--mpi"] if self.init else [])],
        }
        if isinstance(configured, launchers.MPILauncher):
            options["mpi_cmd"] = list(self._launcher.command)
        with _launching("engines"):
            self._cluster.start_engines_sync(self.size, **options)
        engine_set = self._cluster.engine_set
        _guard(self._warden, engine_set)
        if self.client is None:
            self.client = self._cluster.connect_client_sync()
        timeout_s = self._cluster.engine_timeout
        _wait(lambda: len(self.client.ids) >= self.size or _ended(engine_set), timeout_s)
        if _ended(engine_set):
            raise _failure("The launcher ended before the engines were up", engine_set)
        if len(self.client.ids) < self.size:
            raise _failure(
                f"Only {len(self.client.ids)} of {self.size} engines came up in {timeout_s} s "
                "(cluster={'engine_timeout': SECONDS} waits longer)",
                engine_set,
            )
        _set_quiet(engine_set, False)

    def stop_engines(self) -> None:
        """End the engines, blocked or not. What the client awaits from them fails at once."""
        engine_set = self._cluster.engine_set
        if engine_set is None or self._warden is None:
            return
        if engine_set.state == "before":
            # Its launch failed or was interrupted, and ipyparallel cannot stop what never ran.
            self._cluster.engines.clear()
            return
        _set_quiet(engine_set, True)
        client = self.client
        if client is not None and not client._closed:
            if len(client.ids) == self.size and not client.outstanding:
                # Idle ranks can finalize MPI and flush their files. Others would wait for ever.
                self._warden.note_descendants()
                self._warden.note_segments()
                client.shutdown(block=False)
                _wait(lambda: _ended(engine_set), _SHUTDOWN_S)
            for engine in list(client.ids):
                # Else the controller finds out only by missing heartbeats for half a minute.
                client._send(client._query_stream, "unregistration_request", {"id": engine})
            _wait(lambda: not client.ids or _ended(self._cluster.controller), _CONTROLLER_S)
        self._warden.end(keep=getattr(self._cluster.controller, "pid", None))
        self._cluster.stop_engines_sync()

    def close(self) -> None:
        if self._warden is None:
            return
        with contextlib.ExitStack() as steps:
            steps.callback(self._cluster.stop_cluster_sync)
            steps.callback(self._warden.close)
            if self.client is not None:
                steps.callback(self.client.close, linger=0)
            if self._cluster.controller is not None:
                _set_quiet(self._cluster.controller, True)
            self.stop_engines()
        self._warden = None

    def _start_controller(self, warden: Warden) -> None:
        with _launching("controller"):
            self._cluster.start_controller_sync()
        controller = self._cluster.controller
        _guard(warden, controller)
        cluster = self._cluster
        roster = os.path.join(cluster.profile_dir, "log", f"engines{cluster.cluster_id}.json")
        for path in [*controller.connection_files.values(), cluster.cluster_file, roster]:
            if path:
                warden.guard_file(path)
        files = controller.connection_files.values()
        _wait(
            lambda: all(map(os.path.exists, files)) or _ended(controller),
            controller.connection_info_timeout,
        )
        if _ended(controller) or not all(map(os.path.exists, files)):
            raise _failure("ipyparallel's controller did not come up", controller)

    def _configured_launcher(self) -> Any:
        """A launcher that is never started, to read what the user's profile says."""
        return self._cluster.engine_launcher_class(parent=self._cluster)


def _thread_environment(thread_level: str | None, init: bool) -> dict[str, str]:
    if thread_level is None:
        return {}
    if thread_level not in THREAD_LEVELS:
        raise Error(f"thread_level must be one of {THREAD_LEVELS}, not {thread_level!r}.")
    if not init:
        raise Error(
            "With init=False your own code chooses the thread level when it initializes MPI. "
            "Leave out thread_level."
        )
    return {"MPI4PY_RC_THREAD_LEVEL": thread_level}


def _configure(size: int, options: Mapping[str, Any] | None) -> Any:
    if not isinstance(options, Mapping | None):
        raise Error(f"cluster must be a dict of ipyparallel.Cluster's keywords, not {options!r}.")
    options = dict(options or {})
    known = ipp.Cluster.class_trait_names()
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else "See its documentation."
            raise Error(f"ipyparallel.Cluster has no keyword {name!r}. {hint}")
    if options.setdefault("n", size) != size:
        raise Error(f"cluster asks for {options['n']} engines and start for {size}. Leave out n.")
    if "engines" not in options:
        options.setdefault("engine_launcher_class", _EngineSet)
    try:
        # We close it ourselves at exit, in the right order.
        cluster = ipp.Cluster(**{"log_level": logging.WARNING, **options, "shutdown_atexit": False})
    except (TraitError, TypeError, ImportError, ValueError) as error:
        raise Error(f"ipyparallel.Cluster refuses these cluster settings: {error}") from None
    if cluster.engine_launcher_class is launchers.MPIEngineSetLauncher:
        cluster.engine_launcher_class = _EngineSet
    return cluster


@contextlib.contextmanager
def _launching(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, subprocess.CalledProcessError) as error:
        raise Error(f"Cannot start the {what}: {error}") from error


def _guard(warden: Warden, launcher: Any) -> None:
    _set_quiet(launcher, True)
    # A set of local engines is a launcher of launchers, and a batch job has no process here.
    for part in [launcher, *getattr(launcher, "launchers", {}).values()]:
        if getattr(part, "process", None) is not None:
            warden.guard(part.pid)
            warden.guard_file(part.output_file)


def _set_quiet(launcher: Any, quiet: bool) -> None:
    """ipyparallel warns when a process ends. That is news only while we expect it to run."""
    cluster = launcher.parent
    launcher.log = logging.Logger("silent", logging.CRITICAL) if quiet else cluster.log
    launcher.stop_callbacks.clear()


def _ended(launcher: Any) -> bool:
    process = getattr(launcher, "process", None)
    if process is None:
        return bool(launcher.state == "after")
    try:
        return bool(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _failure(problem: str, launcher: Any) -> Error:
    lines = launcher.get_output().strip().splitlines()[-_OUTPUT_LINES:]
    said = "\n".join(["said:", *lines]) if lines else "printed nothing."
    return Error(f"{problem}. `{launcher.arg_str}` {said}")


def _wait(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
