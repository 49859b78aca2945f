"""Settings of a launch that need no MPI to check."""

import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest
from ipyparallel.cluster.launcher import LocalControllerLauncher, SlurmControllerLauncher

import mpiscope
from mpiscope.launch.ipyparallel.cluster_settings import (
    has_usual_heartbeat,
    may_choose_ports,
    registration_option,
)
from mpiscope.launch.new_recording import parse_budget


@pytest.mark.parametrize(
    ("budget", "size"),
    [(4096, 4096), ("4096", 4096), ("500MB", 500_000_000), ("2GiB", 2**31), ("1.5 kib", 1536)],
)
def test_a_budget_is_bytes_or_text(budget, size):
    assert parse_budget(budget) == size


@pytest.mark.parametrize("budget", [0, -1, True, None, "", "MB", "2 GiBs", float("nan"), "9" * 400])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(mpiscope.Error, match="such as 500MB"):
        parse_budget(budget)


@pytest.mark.parametrize("begin", [lambda: mpiscope.start(2), lambda: mpiscope.attach(None)])
def test_other_platforms_are_told_what_is_supported(begin, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(mpiscope.Error, match=r"on Linux .* This is Darwin"):
        begin()


@pytest.mark.parametrize(
    ("controller_args", "engine_args", "file", "usual"),
    [
        (["--ip=*"], ["--mpi"], "ipython_config.py", True),
        (["--ping=9000"], [], "ipython_config.py", False),
        (["--HeartMonitor.period=9000"], [], "ipython_config.py", False),
        ([], ["--IPEngine.max_heartbeat_misses=0"], "ipython_config.py", False),
        ([], [], "ipcontroller_config.py", False),
        ([], [], "ipengine_config.json", False),
    ],
)
def test_the_users_heartbeat_is_left_alone(tmp_path, controller_args, engine_args, file, usual):
    (tmp_path / file).touch()
    cluster = SimpleNamespace(controller_args=controller_args, profile_dir=tmp_path)
    launcher = SimpleNamespace(controller_args=[], engine_args=engine_args)
    assert has_usual_heartbeat(cluster, launcher, launcher) == usual


@pytest.mark.parametrize(
    ("kind", "options", "file", "chosen"),
    [
        (LocalControllerLauncher, [], "ipython_config.py", True),
        (LocalControllerLauncher, ["--ports=7000-7100"], "ipython_config.py", False),
        (LocalControllerLauncher, [], "ipcontroller_config.py", False),
        (SlurmControllerLauncher, [], "ipython_config.py", False),
    ],
)
def test_ports_are_reserved_for_other_nodes_too(tmp_path, kind, options, file, chosen):
    (tmp_path / file).touch()
    cluster = SimpleNamespace(controller_args=options, profile_dir=tmp_path)
    controller = kind(profile_dir=str(tmp_path))
    assert may_choose_ports(cluster, controller, serves_other_nodes=True) == chosen


@pytest.mark.parametrize(
    ("timeout_s", "options", "added"),
    [
        (200, [], ["--IPController.registration_timeout=200"]),
        (5, [], []),
        (200, ["--IPController.registration_timeout=9"], []),
    ],
)
def test_the_controller_awaits_a_heartbeat_as_long_as_start(tmp_path, timeout_s, options, added):
    cluster = SimpleNamespace(controller_args=[], profile_dir=tmp_path, engine_timeout=timeout_s)
    assert registration_option(cluster, SimpleNamespace(controller_args=options)) == added


def test_help_loads_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "mpiscope", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"bokeh", "ipyparallel", "mpi4py", "numpy", "panel", "polars", "rich"}
