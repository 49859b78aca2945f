"""Jobs on three hosts with skewed clocks, separate /tmp and no shared working directory."""

import contextlib
import json
import os
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

import mpiscope
from mpiscope.analysis.hangs.causes import HANGS
from mpiscope.analysis.query import clocks
from mpiscope.protocol.ticket import Ticket

PROGRAMS = Path(__file__).parents[2] / "programs" / "nodes"
HOSTS = ["head", "left", "right"]
# Longer than a relay keeps a silent connection. `make test-all` cuts for 30 s.
CUT_S = float(os.environ.get("MPISCOPE_CUT_SECONDS", "7"))


@pytest.fixture(scope="module")
def on_hydra(mpi):
    if mpi.vendor != "MPICH":
        pytest.skip("what crosses hosts is the same for every MPI, so it is tested on MPICH")
    if mpi.version < (5,):
        pytest.skip("over TCP, MPICH 4.0 can hang in MPI_Finalize, watched or not")


def states(path):
    with contextlib.suppress(mpiscope.Error), warnings.catch_warnings(action="ignore"):
        return mpiscope.open(path).ranks()["state"].to_list()
    return []


def in_contact(path):
    now = states(path)
    return len(now) == 3 and set(now) <= {"computing", "in_mpi"}


def secrets_of(relay):
    text = relay.environ()["MPISCOPE_RELAY"]
    return text.split(":")[1], Ticket.from_text(text).remote.secret_key


@pytest.fixture(scope="module")
def troubled(on_hydra, make_hosts, wait_until):
    """One job, during which the link to `right` is cut, and then relays and hub are killed."""
    with contextlib.closing(make_hosts()) as hosts:
        path, seen = hosts.folder / "run", SimpleNamespace()
        job = hosts.run_job("--hub-address", "net2", "--", sys.executable, PROGRAMS / "ring.py")
        wait_until(lambda: in_contact(path) and (hosts.folder / "turn").exists(), 90)
        relays = hosts.relays()
        seen.relay_cpus = [relay.cpu_affinity() for relay in relays]
        seen.secrets = secrets_of(relays[0])
        seen.commands = [" ".join(process.words) for process in hosts.processes()]

        hosts.set_link("right", up=False)
        cut_at, turn = time.monotonic(), int((hosts.folder / "turn").read_text())
        wait_until(lambda: states(path)[2] == "unreachable")
        time.sleep(max(cut_at + CUT_S - time.monotonic(), 0))
        with warnings.catch_warnings(action="ignore"):
            seen.findings = mpiscope.open(path).diagnose()
        seen.while_cut = states(path)
        seen.turns_while_cut = int((hosts.folder / "turn").read_text()) - turn
        hosts.set_link("right", up=True)
        wait_until(lambda: in_contact(path), 60)
        seen.before_kill = mpiscope.open(path).drops()

        for relay in relays:
            relay.kill()
        wait_until(lambda: len(set(hosts.relays()) - set(relays)) == 2)
        (hub,) = (each for each in hosts.processes() if "mpiscope.collect.hub.main" in each.words)
        hub.kill()
        (hosts.folder / "stop").touch()
        out, seen.errors = hosts.finish(job)
        wait_until(lambda: not hosts.relays(), what="the relays to end")
    seen.reports, seen.recording = json.loads(out), mpiscope.open(path)
    return seen


@pytest.fixture(scope="module")
def engines_job(on_hydra, make_hosts):
    """It mostly waits, so the first test starts it, and only the last one waits for it."""
    with contextlib.closing(make_hosts()) as hosts:
        yield hosts, hosts.start(sys.executable, PROGRAMS / "engines.py", hosts.launcher)


@pytest.fixture(scope="module")
def cut_off_job(on_hydra, mpi, make_hosts):
    """`right` never reaches the hub, which it takes several seconds to give up on."""
    with contextlib.closing(make_hosts()) as hosts:
        hosts.install(mpi.compile("nodes/barriers.c"))
        hosts.set_link("right", up=False)
        yield hosts, hosts.run_job("--hub-address", "10.2.0.1:7000", "--", "./barriers")


@pytest.mark.usefixtures("engines_job")
def test_a_node_that_cannot_reach_the_hub_is_named_with_the_fix(cut_off_job):
    hosts, job = cut_off_job
    _, errors = hosts.finish(job)
    assert "Node right cannot reach the hub at port 7000 of head (10.2.0.1)" in errors
    assert "--hub-address" in errors
    assert "Nothing of rank 2 reached the hub" in errors
    assert "Node left" not in errors
    run = mpiscope.open(hosts.folder / "run")
    with pytest.warns(mpiscope.IncompleteWarning, match="rank 2"):
        assert set(run.profile()["rank"]) == {0, 1}


def test_each_host_has_a_relay_that_the_program_cannot_notice(troubled):
    assert troubled.recording.ranks()["host"].to_list() == HOSTS
    assert [report["children"] for report in troubled.reports] == [False] * 3
    assert len(troubled.relay_cpus) == 2
    assert all(set(cpus) >= os.sched_getaffinity(0) for cpus in troubled.relay_cpus)


def test_no_secret_is_on_a_command_line_or_in_the_recording(troubled):
    assert any("hydra_pmi_proxy" in command for command in troubled.commands)
    texts = [command.encode() for command in troubled.commands]
    texts += [file.read_bytes() for file in troubled.recording.path.iterdir()]
    for secret in troubled.secrets:
        assert not any(secret.encode() in text for text in texts)


def test_ranks_behind_a_cut_link_are_out_of_contact_and_not_hung(troubled):
    assert troubled.while_cut[2] == "unreachable"
    assert troubled.turns_while_cut > 0
    assert [each for each in troubled.findings if each.kind in HANGS] == []
    assert troubled.before_kill.is_empty()


def test_every_call_arrives_once_despite_the_cut_and_the_killed_relays_and_hub(troubled):
    run, turns = troubled.recording, len(troubled.reports[0]["wall_ns"])
    assert run.ranks()["state"].to_list() == ["finished"] * 3
    assert run.profile().filter(function="MPI_Sendrecv")["calls"].to_list() == [turns] * 3
    for (_,), calls in run.calls().sort("seq").group_by("rank"):
        assert calls["seq"].to_list() == list(range(calls.height))
        assert calls.filter(function="MPI_Sendrecv")["line"].is_not_null().sum() == turns
    # Only regions that a killed relay had read and not delivered are gone, and they are counted.
    drops = run.drops()
    assert set(drops["name"]) <= {"notes"}
    with warnings.catch_warnings(action="ignore"):
        missing = 3 * turns - run.regions().height
    assert 0 <= missing <= drops["count"].sum()


def test_skewed_clocks_agree_within_the_stated_uncertainty(troubled):
    skews = [report["monotonic_s"] for report in troubled.reports]
    assert skews[1] - skews[0] > 1000
    assert skews[2] - skews[1] > 1000

    snapshot = troubled.recording._snapshot()
    sends = troubled.recording.calls().filter(function="MPI_Send").sort("rank", "seq")
    walls = [pair for report in troubled.reports for pair in report["wall_ns"]]
    sends = sends.filter(pl.col("line") == pl.col("line").first()).with_columns(
        least=pl.Series([pair[0] for pair in walls]) - pl.col("start_ns"),
        most=pl.Series([pair[1] for pair in walls]) - pl.col("start_ns"),
    )
    sends = clocks.with_uncertainty(snapshot, sends, "rank", "start_ns").with_columns(
        least=pl.col("least") - pl.col("uncertainty_ns"),
        most=pl.col("most") + pl.col("uncertainty_ns"),
    )
    # In each turn, one difference between the wall clock and the run's time must suit all hosts.
    turns = sends.group_by(pl.int_range(pl.len()).over("rank")).agg(
        room=pl.min("most") - pl.max("least"), span=pl.max("start_ns") - pl.min("start_ns")
    )
    # The wall clock may be slewed by up to 500 parts in a million.
    assert turns.filter(pl.col("room") < -pl.col("span") / 2000).is_empty()
    by_rank = sends.group_by("rank").agg(pl.median("uncertainty_ns")).sort("rank")
    head, left, right = by_rank["uncertainty_ns"]
    assert head == 0
    assert 0 < left < 50e6
    assert 0 < right < 50e6
    assert troubled.recording.info()["clock_uncertainty_ns"] >= max(left, right)


def test_a_short_compiled_job_is_whole_though_its_relays_are_killed_with_it(mpi, hosts):
    """This one runs on every MPI, since each launcher passes the environment on in its own way."""
    if mpi.vendor not in ("MPICH", "Open MPI"):
        pytest.skip("these hosts are not known to suit this MPI's launcher")
    if mpi.version < (5,):
        pytest.skip("on these hosts, jobs of Debian's older MPIs hang, watched or not")
    hosts.install(mpi.compile("nodes/barriers.c"))
    job = hosts.run_job("--", "./barriers", KILL_AT_END="1")
    commands, secrets = set(), set()
    while job.poll() is None:
        commands |= {" ".join(process.words) for process in hosts.processes()}
        for relay in hosts.relays():
            with contextlib.suppress(Exception):  # It may have just ended.
                secrets |= set(secrets_of(relay))
        time.sleep(0.05)
    hosts.finish(job)
    assert secrets
    assert not any(secret in command for secret in secrets for command in commands)
    run = mpiscope.open(hosts.folder / "run")
    assert run.ranks().select("host", "state").rows() == [(host, "finished") for host in HOSTS]
    barriers = run.profile().filter(function="MPI_Barrier").group_by("rank").agg(pl.sum("calls"))
    assert barriers["calls"].to_list() == [1001] * 3


def test_engines_on_other_hosts_are_started_steered_and_attached(engines_job):
    hosts, job = engines_job
    hosts.finish(job)
    seen = json.loads((hosts.folder / "seen.json").read_text())
    assert seen["started"] == seen["attached"] == [[host, 1] for host in HOSTS]
    assert seen["tools"] == [0, 1, 2]
    assert seen["ended"] == ["finished"] * 3
    assert any("Nodes left and right cannot reach the hub" in each for each in seen["warnings"])
