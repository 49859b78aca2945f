"""An ipyparallel cluster of our own, whose engines are the ranks of one job."""

import contextlib
import enum
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import traitlets.log
from ipyparallel.cluster.launcher import LocalControllerLauncher, MPILauncher, SSHLauncher

from mpiscope._errors import Error
from mpiscope._processes import wait_until
from mpiscope.launch.ipyparallel import batch, cluster_settings, launchers, ports
from mpiscope.launch.mpi.forwarding import forwarding_to_engines
from mpiscope.launch.mpi.launcher import Launcher, names_hosts
from mpiscope.launch.reaper import JobReaper

_SHUTDOWN_S = 5
_CONTROLLER_S = 30
# What ipyparallel adds to the environment of its engines.
_ENGINE_VARIABLES = ("IPP_CONNECTION_INFO", "IPP_CLUSTER_ID", "IPP_PROFILE_DIR")

Say = Callable[[str], None]


class ClusterState(enum.Enum):
    """A cluster passes through these in order. `close` may skip to the last."""

    CONFIGURED = enum.auto()
    CONTROLLER_LAUNCHED = enum.auto()
    # The first `start_engines` has made the `client`. Engines may now come and go.
    CONNECTED = enum.auto()
    CLOSED = enum.auto()


class Cluster:
    """Making one only checks the settings. The controller and `client` outlive their engines.

    `user_launcher` says that the user named the launcher, so that a batch script must use it too.
    """

    client: Any

    def __init__(
        self,
        launcher: Launcher,
        init: bool,
        thread_level: str | None,
        options: Mapping[str, Any] | None,
        user_launcher: bool = False,
    ) -> None:
        assert launcher.size is not None
        self.size = launcher.size
        self.init = init
        self._launcher = launcher
        self._user_launcher = user_launcher
        threads = cluster_settings.thread_environment(thread_level, init)
        self._environment = {**launcher.environment, **threads}
        if launcher.reserved and not init:
            self._environment["MPISCOPE_RESERVE_BY_SESSION"] = "1"
        self._cluster = cluster_settings.configure(self.size, options)
        self._configured = _as_configured(self._cluster.engine_launcher_class, self._cluster)
        if batch.is_batch(self._configured):
            batch.check(self._configured, user_launcher)
        self._state = ClusterState.CONFIGURED
        self._reserved_ports = contextlib.ExitStack()
        self._cancelled = threading.Event()
        # The ids of the requests that were unanswered when `stop_engines` ended their engines.
        self.stopped_requests: set[str] = set()

    @property
    def command(self) -> list[str]:
        if batch.is_batch(self._configured):
            return [*self._configured.submit_command, *self._configured.engine_cmd]
        return self._launcher.command_for(self._configured.engine_cmd)

    @property
    def job_launcher(self) -> Launcher | None:
        """Starts another job like that of the engines. None if they are not launched from here."""
        configured = self._configured
        if not isinstance(configured, MPILauncher) or not self.init:
            return None
        command = (*self._launcher.command, *configured.mpi_args)
        environment = {**configured.environment, **self._environment}
        return replace(self._launcher, command=command, environment=environment)

    @property
    def spans_nodes(self) -> bool:
        """Whether the engines may be put on other nodes."""
        if isinstance(self._configured, MPILauncher):
            return self._launcher.spans_nodes or any(map(names_hosts, self._configured.mpi_args))
        return batch.is_batch(self._configured) or isinstance(self._configured, SSHLauncher)

    def launch_controller(self, address: str | None) -> None:
        """Launches it without waiting. Other nodes reach this one at `address`, or "*" for any."""
        self._address, self._reaper = address, JobReaper()
        self._state = ClusterState.CONTROLLER_LAUNCHED
        cluster = self._cluster
        configured = _as_configured(cluster.controller_launcher_class, cluster)
        # Without CURVE anyone who reaches its ports, if only on loopback, reads the cells' output.
        options: dict[str, Any] = {
            "environment": {**configured.environment, "IPP_ENABLE_CURVE": "1"}
        }
        if batch.is_batch(configured):
            options |= batch.script_options(configured)
        if address is not None and not (
            cluster.controller_ip or cluster_settings.has_option(cluster, configured, "ip")
        ):
            # A controller in a batch job has none of this node's addresses.
            elsewhere = not isinstance(configured, LocalControllerLauncher)
            cluster.controller_ip = "*" if elsewhere or ":" in address else address
        added = cluster_settings.registration_option(cluster, configured)
        if cluster_settings.may_choose_ports(cluster, configured, address is not None):
            added += ports.reserve(self._reserved_ports)
        self._beats_fast = not self.spans_nodes and cluster_settings.has_usual_heartbeat(
            cluster, configured, self._configured
        )
        if self._beats_fast:
            added += cluster_settings.FAST_HEARTBEAT
        cluster.controller_args = [*cluster.controller_args, *added]
        with launchers.tracked_launch("controller", self._reaper, lambda: cluster.controller):
            cluster.start_controller_sync(**options)
        files = cluster.controller.connection_files.values()
        engines = os.path.join(cluster.profile_dir, "log", f"engines{cluster.cluster_id}.json")
        for path in filter(None, [*files, cluster.cluster_file, engines]):
            self._reaper.track_file(path)

    def start_engines(self, environment: Mapping[str, str], say: Say) -> None:
        """Launches engines with these further variables, and waits until all have registered."""
        if self._state is ClusterState.CONTROLLER_LAUNCHED:
            self._await_controller(say)
        cluster = self._cluster
        with launchers.tracked_launch("engines", self._reaper, lambda: cluster.engine_set):
            processes = self.size + self._launcher.reserved
            cluster.start_engines_sync(processes, **self._engine_options(environment))
        engine_set = cluster.engine_set
        if self._state is ClusterState.CONTROLLER_LAUNCHED:
            self.client = _connect(cluster)
            self._state = ClusterState.CONNECTED
        timeout_s = cluster.engine_timeout
        self._await(
            "the engines", engine_set, lambda: len(self.client.ids) >= self.size, timeout_s, say
        )
        if len(self.client.ids) < self.size:
            raise launchers.launch_error(
                f"Only {len(self.client.ids)} of {self.size} engines came up in {timeout_s} s "
                "(cluster={'engine_timeout': SECONDS} waits longer)",
                engine_set,
                cluster.controller,
            )
        # Should the launcher be killed, there will be no rank left to ask.
        self._reaper.track_shared_memory()
        launchers.set_quiet(engine_set, False)

    def output_tail(self) -> str:
        """What the launcher has said about engines that ended by themselves."""
        if (engine_set := self._cluster.engine_set) is None:
            return ""
        # It says why only once it has ended them all.
        job = _job_of(engine_set, lambda _: None)
        wait_until(lambda: launchers.has_ended(engine_set, job), _SHUTDOWN_S)
        return launchers.output_tail(engine_set.get_output())

    def cancel_start(self) -> None:
        """Makes a present or later wait in `start_engines` fail. Any thread may call this."""
        self._cancelled.set()

    def stop_engines(self) -> None:
        """Ends the engines, blocked or not. What the client awaits from them fails at once."""
        engine_set, controller = self._cluster.engine_set, self._cluster.controller
        if engine_set is None:
            return
        if engine_set.state == "before":
            # Its launch failed or was interrupted, and ipyparallel cannot stop what never ran.
            self._cluster.engines.clear()
            return
        launchers.set_quiet(engine_set, True)
        if self._state is ClusterState.CONNECTED and not (client := self.client)._closed:
            self._reaper.track_shared_memory()
            self.stopped_requests |= client.outstanding
            if len(client.ids) == self.size and not client.outstanding:
                # Idle ranks can finalize MPI and flush their files. Others would wait for ever.
                self._reaper.track_descendants()
                client.shutdown(block=False)
                job = _job_of(engine_set, lambda _: None)
                wait_until(lambda: launchers.has_ended(engine_set, job), _SHUTDOWN_S)
            for engine in list(client.ids):
                # Else the controller finds out only by missing heartbeats for half a minute.
                client._send(client._query_stream, "unregistration_request", {"id": engine})
            wait_until(lambda: not client.ids or launchers.has_ended(controller), _CONTROLLER_S)
        self._reaper.end_processes(keep=getattr(controller, "pid", None))
        if batch.is_batch(engine_set):
            self._reaper.cancel_batch_job(batch.cancel_command(engine_set))
            self._cluster.engines.clear()
        self._cluster.stop_engines_sync()

    def close(self) -> None:
        controller = self._cluster.controller
        # Each step runs even if one before it fails. The last comes first.
        with contextlib.ExitStack() as steps:
            steps.callback(setattr, self, "_state", ClusterState.CLOSED)
            if self._state in (ClusterState.CONFIGURED, ClusterState.CLOSED):
                return
            steps.push(self._reserved_ports)
            steps.callback(self._cluster.stop_cluster_sync)
            if batch.is_batch(controller):
                # The reaper cancels its job, and to cancel it again may be an error.
                steps.callback(setattr, self._cluster, "controller", None)
            steps.callback(self._reaper.close)
            if self._state is ClusterState.CONNECTED:
                steps.callback(self.client.close, linger=0)
            if controller is not None:
                launchers.set_quiet(controller, True)
            self.stop_engines()

    def _engine_options(self, environment: Mapping[str, str]) -> dict[str, Any]:
        configured = self._configured
        added, launcher = {**self._environment, **environment}, self._launcher
        if self._address is not None:
            launcher = forwarding_to_engines(
                launcher, [*configured.environment, *added, *_ENGINE_VARIABLES]
            )
        options: dict[str, Any] = {
            "environment": {**configured.environment, **launcher.environment, **added},
            "engine_args": [*configured.engine_args, *(["--mpi"] if self.init else [])],
        }
        if launcher.reserved and not self.init:
            before = [sys.executable, "-P", "-m", "mpiscope.rank.reserved_engine"]
            options["engine_cmd"] = [*before, *configured.engine_cmd]
        if self._beats_fast:
            options["engine_args"].append(cluster_settings.FAST_HEARTBEAT_OF_ENGINES)
        if self._address is not None:
            # A node that shares no file system with this one lacks the IPython profile.
            options["engine_args"].append("--IPEngine.auto_create=True")
        command = list(launcher.command)
        if isinstance(configured, MPILauncher):
            options["mpi_cmd"] = command
        elif batch.is_batch(configured):
            options |= batch.script_options(configured, command if self._user_launcher else None)
        return options

    def _await_controller(self, say: Say) -> None:
        controller = self._cluster.controller
        files = controller.connection_files.values()

        def is_up() -> bool:
            # ipyparallel sleeps for half a second if it finds one empty.
            return all(os.path.exists(path) and os.path.getsize(path) for path in files)

        name = "ipyparallel's controller"
        self._await(name, controller, is_up, controller.connection_info_timeout, say)
        if not is_up():
            raise launchers.launch_error(f"{name} did not come up", controller)

    def _await(
        self, what: str, launcher: Any, is_up: Callable[[], bool], timeout_s: float, say: Say
    ) -> None:
        """Time in a queue does not count. Raises if the launcher ends, but not if time runs out."""
        if job := _job_of(launcher, say):
            say(f"Submitted job {launcher.job_id} for {what}. An interrupt cancels it.")
        deadline = math.inf
        while not is_up() and time.monotonic() < deadline:
            if launchers.has_ended(launcher, job):
                ending = "The launcher ended" if job is None else f"The job was {job.state}"
                raise launchers.launch_error(f"{ending} before {what} came up", launcher)
            queued = job is not None and job.state != "RUNNING"
            deadline = math.inf if queued else min(deadline, time.monotonic() + timeout_s)
            if self._cancelled.wait(0.01):
                raise Error(f"The scope was closed before {what} came up.")


def _job_of(launcher: Any, say: Say) -> batch.QueuedJob | None:
    return batch.QueuedJob(launcher, say, time.monotonic()) if batch.is_batch(launcher) else None


def _as_configured(launcher_class: Any, cluster: Any) -> Any:
    """A launcher that is never started, to read what the user's profile says."""
    # Without the profile's directory, a batch launcher makes `log` in the working one.
    return launcher_class(parent=cluster, profile_dir=cluster.profile_dir)


def _connect(cluster: Any) -> Any:
    def is_wanted(record: logging.LogRecord) -> bool:
        # CURVE takes the place of signatures, which the client's session does not know.
        return not record.getMessage().startswith("Message signing is disabled")

    log = traitlets.log.get_logger()
    log = log.logger if isinstance(log, logging.LoggerAdapter) else log
    log.addFilter(is_wanted)
    try:
        return cluster.connect_client_sync()
    finally:
        log.removeFilter(is_wanted)
