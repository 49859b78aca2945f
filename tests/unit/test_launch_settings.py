"""Settings of a launch that need no MPI to check."""

import platform
import subprocess
import sys

import pytest

import mpiscope
from mpiscope.launch.output import parse_budget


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


def test_help_loads_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "mpiscope", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"bokeh", "ipyparallel", "mpi4py", "numpy", "panel", "polars", "rich"}
