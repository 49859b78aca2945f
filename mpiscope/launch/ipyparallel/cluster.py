"""An ipyparallel cluster of our own, whose engines are the ranks of one job."""

import contextlib
import logging
import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import traitlets.log
from ipyparallel.cluster import launcher as launchers

from mpiscope._errors import Error
from mpiscope.launch.ipyparallel import batch, ports
from mpiscope.launch.ipyparallel.cluster_settings import configure, thread_environment
from mpiscope.launch.mpi.launcher import Launcher, names_hosts
from mpiscope.launch.reaper import JobReaper, runs, wait_until

_SHUTDOWN_S = 5
_SUBMISSION_S = 10
_CONTROLLER_S = 30
_OUTPUT_LINES = 40
# What ipyparallel adds to the environment of its engines.
_ENGINE_VARIABLES = ("IPP_CONNECTION_INFO", "IPP_CLUSTER_ID", "IPP_PROFILE_DIR")

Say = Callable[[str], None]


class Cluster:
    """Making one only checks the settings. The controller and `client` outlive their engines.

    `own_launcher` says that the user named the launcher, so that a batch script must use it too.
    """

    def __init__(
        self,
        launcher: Launcher,
        init: bool,
        thread_level: str | None,
        options: Mapping[str, Any] | None,
        own_launcher: bool = False,
    ) -> None:
        assert launcher.size is not None
        self.size = launcher.size
        self.init = init
        self.client: Any = None
        self._launcher = launcher
        self._own_launcher = own_launcher
        self._environment = {**launcher.environment, **thread_environment(thread_level, init)}
        self._cluster = configure(self.size, options)
        self._configured = _as_configured(self._cluster.engine_launcher_class, self._cluster)
        if batch.is_batch(self._configured):
            batch.check(self._configured, own_launcher)
        self._reaper: JobReaper | None = None
        self._held = contextlib.ExitStack()
        self._given_up = threading.Event()
        # Set before the launch if engines may be on other nodes: an address of this one, or "*".
        self.reached_at: str | None = None

    @property
    def command(self) -> list[str]:
        if batch.is_batch(self._configured):
            return [*self._configured.submit_command, *self._configured.engine_cmd]
        return self._launcher.command_for(self._configured.engine_cmd)

    @property
    def leaves_node(self) -> bool:
        """Whether the engines may be put on other nodes."""
        if isinstance(self._configured, launchers.MPILauncher):
            return self._launcher.spans_nodes or any(map(names_hosts, self._configured.mpi_args))
        return batch.is_batch(self._configured) or isinstance(
            self._configured, launchers.SSHLauncher
        )

    def launch_controller(self) -> None:
        """Does not wait for it: `start_engines` does."""
        reaper = self._reaper = JobReaper()
        cluster = self._cluster
        configured = _as_configured(cluster.controller_launcher_class, cluster)
        # Without CURVE anyone who reaches its ports, if only on loopback, reads the cells' output.
        options: dict[str, Any] = {
            "environment": {**configured.environment, "IPP_ENABLE_CURVE": "1"}
        }
        if batch.is_batch(configured):
            options |= batch.script_options(configured)
        if self.reached_at is not None and not (
            cluster.controller_ip or _has_option(cluster, configured, "ip")
        ):
            # One in a batch job has none of this node's addresses.
            elsewhere = not isinstance(configured, launchers.LocalControllerLauncher)
            cluster.controller_ip = "*" if elsewhere or ":" in self.reached_at else self.reached_at
        # Between nodes, the profile may have named the ports that a firewall lets through.
        if self.reached_at is None and not _has_option(cluster, configured, "port"):
            reserved = ports.reserve(self._held)
            cluster.controller_args = [
                *cluster.controller_args,
                *([f"--ports={reserved}"] if reserved else []),
            ]
        with _launching("controller", reaper, lambda: cluster.controller):
            cluster.start_controller_sync(**options)
        controller = cluster.controller
        files = controller.connection_files.values()
        roster = os.path.join(cluster.profile_dir, "log", f"engines{cluster.cluster_id}.json")
        for path in filter(None, [*files, cluster.cluster_file, roster]):
            reaper.guard_file(path)

    def start_engines(self, environment: Mapping[str, str], say: Say) -> None:
        """Launch engines with these further variables, and wait until all have registered."""
        if self._reaper is None:
            self.launch_controller()
        assert self._reaper is not None
        if self.client is None:
            self._await_controller(say)
        cluster = self._cluster
        with _launching("engines", self._reaper, lambda: cluster.engine_set):
            cluster.start_engines_sync(self.size, **self._engine_options(environment))
        engine_set = cluster.engine_set
        if self.client is None:
            self.client = _connect(cluster)
        timeout_s = cluster.engine_timeout
        self._await(
            "the engines", engine_set, lambda: len(self.client.ids) >= self.size, timeout_s, say
        )
        if len(self.client.ids) < self.size:
            raise _failure(
                f"Only {len(self.client.ids)} of {self.size} engines came up in {timeout_s} s "
                "(cluster={'engine_timeout': SECONDS} waits longer)",
                engine_set,
                cluster.controller,
            )
        # Should the launcher be killed, there will be no rank left to ask.
        self._reaper.note_segments()
        _set_quiet(engine_set, False)

    def give_up(self) -> None:
        """End any wait for engines, now or later. Any thread may call this."""
        self._given_up.set()

    def stop_engines(self) -> None:
        """End the engines, blocked or not. What the client awaits from them fails at once."""
        engine_set = self._cluster.engine_set
        if engine_set is None or self._reaper is None:
            return
        if engine_set.state == "before":
            # Its launch failed or was interrupted, and ipyparallel cannot stop what never ran.
            self._cluster.engines.clear()
            return
        _set_quiet(engine_set, True)
        client = self.client
        if client is not None and not client._closed:
            self._reaper.note_segments()
            if len(client.ids) == self.size and not client.outstanding:
                # Idle ranks can finalize MPI and flush their files. Others would wait for ever.
                self._reaper.note_descendants()
                client.shutdown(block=False)
                wait_until(_Progress(engine_set, lambda _: None).has_ended, _SHUTDOWN_S)
            for engine in list(client.ids):
                # Else the controller finds out only by missing heartbeats for half a minute.
                client._send(client._query_stream, "unregistration_request", {"id": engine})
            wait_until(lambda: not client.ids or _ended(self._cluster.controller), _CONTROLLER_S)
        self._reaper.end(keep=getattr(self._cluster.controller, "pid", None))
        if batch.is_batch(engine_set):
            self._reaper.cancel_job(batch.cancel_command(engine_set))
            self._cluster.engines.clear()
        self._cluster.stop_engines_sync()

    def close(self) -> None:
        if self._reaper is None:
            return
        controller = self._cluster.controller
        with contextlib.ExitStack() as steps:
            steps.push(self._held)
            steps.callback(self._cluster.stop_cluster_sync)
            if batch.is_batch(controller):
                # The reaper cancels its job, and to cancel it again may be an error.
                steps.callback(setattr, self._cluster, "controller", None)
            steps.callback(self._reaper.close)
            if self.client is not None:
                steps.callback(self.client.close, linger=0)
            if controller is not None:
                _set_quiet(controller, True)
            self.stop_engines()
        self._reaper = None

    def _engine_options(self, environment: Mapping[str, str]) -> dict[str, Any]:
        configured = self._configured
        added, launcher = {**self._environment, **environment}, self._launcher
        if self.reached_at is not None:
            launcher = launcher.forwarding([*configured.environment, *added, *_ENGINE_VARIABLES])
        options: dict[str, Any] = {
            "environment": {**configured.environment, **launcher.environment, **added},
            "engine_args": [*configured.engine_args, *(["--mpi"] if self.init else [])],
        }
        if self.reached_at is not None:
            # A node that shares no file system with this one lacks the IPython profile.
            options["engine_args"].append("--IPEngine.auto_create=True")
        command = list(launcher.command)
        if isinstance(configured, launchers.MPILauncher):
            options["mpi_cmd"] = command
        elif batch.is_batch(configured):
            options |= batch.script_options(configured, command if self._own_launcher else None)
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
            raise _failure(f"{name} did not come up", controller)

    def _await(
        self, what: str, launcher: Any, is_up: Callable[[], bool], timeout_s: float, say: Say
    ) -> None:
        """Time in a queue does not count. Raises if the launcher ends, but not if time runs out."""
        if batch.is_batch(launcher):
            say(f"Submitted job {launcher.job_id} for {what}. An interrupt cancels it.")
        progress = _Progress(launcher, say)
        deadline = math.inf
        while not is_up() and time.monotonic() < deadline:
            if progress.has_ended():
                raise _failure(f"{progress.ending} before {what} came up", launcher)
            deadline = math.inf if progress.queued else min(deadline, time.monotonic() + timeout_s)
            if self._given_up.wait(0.01):
                raise Error(f"The scope was closed before {what} came up.")


def _as_configured(launcher_class: Any, cluster: Any) -> Any:
    """A launcher that is never started, to read what the user's profile says."""
    # Without the profile's directory, a batch launcher makes `log` in the working one.
    return launcher_class(parent=cluster, profile_dir=cluster.profile_dir)


def _connect(cluster: Any) -> Any:
    def is_news(record: logging.LogRecord) -> bool:
        # CURVE takes the place of signatures, which the client's session does not know.
        return not record.getMessage().startswith("Message signing is disabled")

    log = traitlets.log.get_logger()
    log = log.logger if isinstance(log, logging.LoggerAdapter) else log
    log.addFilter(is_news)
    try:
        return cluster.connect_client_sync()
    finally:
        log.removeFilter(is_news)


def _has_option(cluster: Any, configured: Any, word: str) -> bool:
    """Whether the user gives the controller an option such as --ip or --IPController.engine_ip."""
    arguments = [*cluster.controller_args, *configured.controller_args]
    return any(re.match(rf"--(.*[._])?{word}", each) for each in arguments)


class _Progress:
    """Whether a launcher's process or batch job is yet to run, or has ended."""

    def __init__(self, launcher: Any, say: Say) -> None:
        self._launcher = launcher
        self._job = batch.QueuedJob(launcher, say) if batch.is_batch(launcher) else None

    def has_ended(self) -> bool:
        if self._job is None:
            return _ended(self._launcher)
        self._job.refresh()
        return self._job.ended

    @property
    def queued(self) -> bool:
        return self._job is not None and not self._job.running

    @property
    def ending(self) -> str:
        return "The launcher ended" if self._job is None else f"The job was {self._job.state}"


@contextlib.contextmanager
def _launching(what: str, reaper: JobReaper, launcher: Callable[[], Any]) -> Iterator[None]:
    """Put what the block launches in the reaper's charge, even if the block is interrupted."""
    try:
        yield
    except (OSError, subprocess.CalledProcessError, launchers.LauncherError) as error:
        raise Error(f"Cannot start the {what}: {error}") from error
    except KeyboardInterrupt:
        # In a notebook the launch goes on in a thread of ipyparallel's.
        if launcher() is not None and launcher().parent._async_thread is not None:
            wait_until(lambda: launcher().state != "before", _SUBMISSION_S)
        raise
    finally:
        if launcher() is not None:
            _guard(reaper, launcher())


def _guard(reaper: JobReaper, launcher: Any) -> None:
    _set_quiet(launcher, True)
    if batch.is_batch(launcher):
        if launcher.job_id:
            reaper.guard_job(batch.cancel_command(launcher))
        reaper.guard_file(launcher.batch_file)
        if launcher.output_file == launcher.trait_defaults("output_file"):
            _guard_log(reaper, launcher.output_file)
    # A set of local engines is a launcher of launchers.
    for part in [launcher, *getattr(launcher, "launchers", {}).values()]:
        if getattr(part, "process", None) is not None:
            reaper.guard(part.pid)
            _guard_log(reaper, part.output_file)


def _guard_log(reaper: JobReaper, path: str) -> None:
    """It gets what compiled code prints, and lies in a directory that others may read."""
    reaper.guard_file(path)
    with contextlib.suppress(OSError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        os.chmod(path, 0o600)


def _set_quiet(launcher: Any, quiet: bool) -> None:
    """ipyparallel warns when a process ends. That is news only while we expect it to run."""
    cluster = launcher.parent
    launcher.log = logging.Logger("silent", logging.CRITICAL) if quiet else cluster.log
    launcher.stop_callbacks.clear()


def _ended(launcher: Any) -> bool:
    process = getattr(launcher, "process", None)
    return bool(launcher.state == "after") if process is None else not runs(process)


def _failure(problem: str, *involved: Any) -> Error:
    return Error(f"{problem}. " + "\n".join(map(_last_words, involved)))


def _last_words(launcher: Any) -> str:
    lines = launcher.get_output().strip().splitlines()[-_OUTPUT_LINES:]
    said = "\n".join(["said:", *lines]) if lines else "printed nothing."
    return f"`{launcher.arg_str}` {said}"
