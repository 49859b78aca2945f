"""Checking what `start` is told about its ipyparallel cluster, before anything is launched."""

import difflib
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ipyparallel as ipp
from ipyparallel.cluster import launcher as launchers
from traitlets import TraitError
from traitlets.config import Config

from mpiscope._errors import Error
from mpiscope.launch.ipyparallel.batch import quoting_refusals
from mpiscope.recording.codes import THREAD_LEVELS

# An engine counts as registered only after two heartbeats, which are 3 s apart by default. These
# beat faster and allow more misses, so that a silent peer is given up no sooner than by default.
FAST_HEARTBEAT = ("--ping=250", "--HeartMonitor.max_heartmonitor_misses=132")
FAST_HEARTBEAT_OF_ENGINES = "--IPEngine.max_heartbeat_misses=234"


class _EngineSet(launchers.MPIEngineSetLauncher):  # type: ignore[misc]
    """Leaves out ipyparallel's --mpi flag, which would always initialize MPI."""

    @property
    def program(self) -> Any:
        return self.engine_cmd


def thread_environment(thread_level: str | None, init: bool) -> dict[str, str]:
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


def has_option(cluster: Any, controller: Any, word: str) -> bool:
    """Whether the user gives the controller an option such as --ip or --IPController.engine_ip."""
    arguments = [*cluster.controller_args, *controller.controller_args]
    return any(re.match(rf"--(.*[._])?{word}", each) for each in arguments)


def has_usual_heartbeat(cluster: Any, controller: Any, engines: Any) -> bool:
    """False if the user may have set the heartbeat, in an option or in the IPython profile."""
    words = [*cluster.controller_args, *controller.controller_args, *engines.engine_args]
    has_files = _has_config_file(cluster, "ipcontroller") or _has_config_file(cluster, "ipengine")
    return not has_files and not any(re.match(r"--(ping|.*[Hh]eart)", word) for word in words)


def may_choose_ports(cluster: Any, controller: Any, serves_other_nodes: bool) -> bool:
    """Whether the controller runs on this node, at ports that the user has left open."""
    if has_option(cluster, controller, "port"):
        return False
    is_here = isinstance(controller, launchers.LocalControllerLauncher)
    # Between nodes, the profile may have named the ports that a firewall lets through.
    return not serves_other_nodes or (is_here and not _has_config_file(cluster, "ipcontroller"))


def registration_option(cluster: Any, controller: Any) -> list[str]:
    """Has the controller wait for an engine's first heartbeat as long as we wait for the engine.

    By default it gives up after 30 s, and from then on ignores that engine's heartbeats.
    """
    is_set = has_option(cluster, controller, "registration_timeout")
    is_longer = 30 < cluster.engine_timeout < math.inf
    if is_set or not is_longer or _has_config_file(cluster, "ipcontroller"):
        return []
    return [f"--IPController.registration_timeout={math.ceil(cluster.engine_timeout)}"]


def _has_config_file(cluster: Any, program: str) -> bool:
    return any(Path(cluster.profile_dir).glob(f"{program}_config.*"))


def configure(size: int, options: Mapping[str, Any] | None) -> Any:
    """An `ipyparallel.Cluster` that has not been started."""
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
        if isinstance(options.get("config"), dict):
            options["config"] = Config(options["config"])
        # We close it ourselves at exit, in the right order.
        cluster = ipp.Cluster(**{"log_level": logging.WARNING, **options, "shutdown_atexit": False})
    except (TraitError, TypeError, ImportError, ValueError) as error:
        raise Error(f"ipyparallel.Cluster refuses these cluster settings: {error}") from None
    if cluster.engine_launcher_class is launchers.MPIEngineSetLauncher:
        cluster.engine_launcher_class = _EngineSet
    cluster.engine_launcher_class = quoting_refusals(cluster.engine_launcher_class)
    cluster.controller_launcher_class = quoting_refusals(cluster.controller_launcher_class)
    return cluster
