"""What each lesson tells its reader is what happens when it runs."""

import ast
import json
import re

import polars as pl
import pytest

import mpiscope

pytestmark = pytest.mark.timeout(480)


def traffic(run, region):
    return run.comm_matrix(region=region).select("source", "dest", "messages", "bytes").rows()


def calls(run, region, rank):
    profile = run.profile(region=region, ranks=rank)
    return dict(profile.group_by("function").agg(pl.sum("calls")).rows())


def test_quickstart(run_all):
    lesson = run_all(1, dashboard=True)
    assert "<iframe" in lesson.outputs["start"][-1]["data"]["text/html"]
    [run] = lesson.recordings
    assert traffic(run, "ring") == [(rank, (rank + 1) % 4, 40, 320) for rank in range(4)]
    # A rank sleeps for 2 s, and waits while the other three do.
    assert run.regions().filter(name="ring")["mpi_ns"].max() > 5e9
    neighbours = [(0, 1), (1, 0), (1, 2), (2, 1), (2, 3), (3, 2)]
    assert traffic(run, "halo") == [(*pair, 1500, 1500 * 8192) for pair in neighbours]
    assert calls(run, "halo", 0)["MPI_Isend"] == 3000
    tube = sorted([*neighbours, (0, 3), (3, 0)])
    assert traffic(run, "tube") == [(*pair, 500, 500 * 8192) for pair in tube]
    assert lesson.cells_that_warn() == set()


def test_hangs(run_all):
    lesson = run_all(2)
    assert lesson.text("small").count("swapped") == 2
    deadlock = "('deadlock', 'certain: True', 'culprits: (0, 1)')"
    assert deadlock in lesson.text("large-finding")
    assert "('missing_rank', 'certain: False', 'culprits: (1,)')" in lesson.text("error-finding")
    assert lesson.text("error-rescue").split() == ["2.0", "2.0"]
    assert deadlock in lesson.text("sync-finding")
    assert lesson.text("exercise").count("not yet") == 2
    assert lesson.text("solution").count("right") == 6
    [run] = lesson.recordings
    assert "MPI_Comm_dup" in run.calls().filter(generation=1)["function"]
    survivors = run.stacks().filter(generation=2, tool="sync_sends", enabled=True)
    assert sorted(survivors["rank"]) == [0, 1]
    assert lesson.cells_that_warn() == set()


def test_who_is_slow(run_all):
    lesson = run_all(3)
    before, after = lesson.recordings
    # Less each rank's head start, which on a busy machine may outweigh the difference in work.
    waited_ns = pl.col("mpi_ns") - (pl.max("start_ns") - pl.col("start_ns"))
    in_mpi = before.regions().filter(name="blocks").sort(waited_ns)["rank"]
    assert (in_mpi[0], in_mpi[-1]) == (3, 0)
    hot = before.hotspots(region="blocks").row(0, named=True)
    assert (hot["rank"], hot["function"]) == (3, "chemistry")
    assert re.search(r"3 +\S chemistry", lesson.text("path"))
    balances = [
        run.efficiency(region=name)["load_balance"][0]
        for run, name in ((before, "blocks"), (after, "pairs"))
    ]
    assert balances[0] < 0.8 < balances[1]
    late = before.waits(region="blocks").filter(kind="late_sender")
    assert {(0, 3), (1, 0), (2, 1)} <= set(late.select("rank", "caused_by").rows())

    pickled = calls(before, "transfer", 1)
    assert pickled == dict.fromkeys(["MPI_Mprobe", "MPI_Get_count", "MPI_Mrecv"], 2000)
    [(*_, size)] = traffic(before, "transfer")
    assert 100 < size / 2000 - 80_000 < 200
    assert re.search("imbalance: Rank(s 2 and)? 3 .* in chemistry ", lesson.text("advice"))
    assert "pickled_hot_path: " in lesson.text("advice")

    assert traffic(after, "transfer") == [(0, 1, 2000, 2000 * 80_000)]
    assert "Sendrecv" in lesson.text("compare")
    lines = mpiscope.compare(before, after).lines
    assert lines.filter(code="comm.send(field, dest=1)")["after_ns"].to_list() == [0]
    assert lines.filter(code="comm.Send(field, dest=1)")["before_ns"].to_list() == [0]
    shares = [line for line in lesson.text("solution").splitlines() if " take " in line]
    shares = [ast.literal_eval(line.partition(" take ")[0]) for line in shares]
    assert [sum(tasks) for tasks in shares] == [30] * 4
    assert sorted(task for tasks in shares for task in tasks) == list(range(16))
    assert lesson.cells_that_warn() == set()


def test_tuning(run_all, mpi):
    lesson = run_all(4)
    [run] = lesson.recordings
    open_mpi = mpi.vendor == "Open MPI"
    algorithms = ast.literal_eval(lesson.text("choices"))
    assert algorithms[0] == ("ignore" if open_mpi else "auto")
    halving = "rabenseifner" if open_mpi else "reduce_scatter_allgather"
    assert {"recursive_doubling", "ring", halving} < set(algorithms)
    plot = json.dumps(lesson.outputs["plot"][-1])
    for algorithm in algorithms:
        sizes = run.calls(region=algorithm, ranks=0).filter(function="MPI_Allreduce")["sent_bytes"]
        assert sorted(sizes.value_counts().rows()) == [(2**n, 15) for n in (3, 9, 15, 21)]
        assert algorithm in plot
    assert "=recursive_doubling" in lesson.text("exports")
    assert lesson.cells_that_warn() == ({"race", "exports"} if open_mpi else set())

    assert "times as fast" in lesson.text("tune") or "No gain" in lesson.text("tune")
    trials = run.info()["tuning"]["trials"]
    # The function makes its own communicator, so that Open MPI needs no launch either.
    assert not any(trial["relaunched"] for trial in trials)
    assert {setting.split("=")[1] for t in trials for setting in t["settings"]} <= set(algorithms)
    assert len(trials) > 2

    assert "Sent and not received: 2000\n" in lesson.text("flood-gauge")
    assert "Sent and not received: 0\n" in lesson.text("drain-gauge")
    if not open_mpi:
        assert "has no pvar" in lesson.text("flood-gauge")
        assert run.catalog().filter(kind="pvar")["provider"].unique().to_list() == ["recorder"]
        return
    assert "from rank 1: 2000\n" in lesson.text("flood-gauge")
    assert "from rank 1: 0\n" in lesson.text("drain-gauge")
    # Later cells have collectives, whose messages may well be unexpected.
    [span] = run.regions().filter(name="posted first", rank=0).select("start_ns", "end_ns").rows()
    queues = run.pvars().filter(pl.col("time_ns").is_between(*span), rank=0, element=1)
    assert queues.filter(name="pml_ob1_posted_recvq_length")["value"].max() > 0
    assert queues.filter(name="pml_ob1_unexpected_msgq_length")["value"].sum() == 0


def test_tool_stacks(run_all):
    lesson = run_all(5)
    run, _ = lesson.recordings
    assert lesson.text("above").splitlines() == ["{'MPI_Allreduce': 100}"] * 2
    below = [ast.literal_eval(line) for line in lesson.text("below").splitlines() if "{" in line]
    assert [seen["MPI_Barrier"] >= 100 for seen in below] == [True, True]
    assert "MPI_Barrier" not in run.profile()["function"]
    assert lesson.text("pvar-value").count("20100.0") == 2
    assert lesson.text("pmpi-run") == "sends: 0, ssends: 100\n"
    assert lesson.text("exercise") == "sends: 0, ssends: 150\n"
    assert lesson.text("solution") == "sends: 0, ssends: 100\n"
    assert lesson.cells_that_warn() == set()


@pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")
def test_dropped_events(run_all):
    lesson = run_all(6)
    [run] = lesson.recordings
    ranks = run.ranks().sort("rank")
    accounted = ranks.select("kept", "filtered", "dropped", "in_flight").sum_horizontal()
    assert ranks["made"].to_list() == accounted.to_list()
    assert ranks["dropped"][1] == 0
    assert calls(run, "bursts", 0)["MPI_Send"] == 500_000
    assert int(lesson.text("inexact").split()[-1]) < 500_000

    assert [json.loads(fields)["tag"] for fields in run.events()["fields"]] == [0, 1, 2]
    # The agent may have reported in the middle of the five.
    assert sum(map(int, re.findall(r"┆ (\d+) +│", lesson.text("safety-drops")))) == 5
    assert "heard: []" in lesson.text("handler")
    assert lesson.text("handler-late") == "heard: ['5 dropped', 'event']\n"
    assert set(run.catalog().filter(kind="event")["provider"]) == {"recorder"}

    assert int(lesson.text("exercise").split()[-1]) > 0
    assert lesson.text("solution").split()[-1] == "0"
    assert calls(run, "filtered", 0)["MPI_Send"] == 500_000
    assert lesson.cells_that_warn() == {"inexact", "safety", "handler"}


def test_sessions(run_all, mpi, waited_plainly):
    lesson = run_all(7)
    run, reserving = lesson.recordings
    open_mpi = mpi.vendor == "Open MPI"
    if not open_mpi:
        assert "the call was local" in lesson.text("verdict")
    elif waited_plainly(run):
        assert "only once rank 3 had called" in lesson.text("verdict")
    psets = ["mpi://WORLD has size 4", "mpi://SELF has size 1"]
    psets += ["mpix://SHARED has size 4"] if open_mpi else []
    assert lesson.text("psets").splitlines() == psets
    selves = run.psets().filter(name="mpi://SELF").sort("rank")
    assert selves["members"].to_list() == [[0], [1], [2], [3]]
    assert lesson.text("comm") == "sum: 6, initialized: False\n"
    assert lesson.text("solution") == "sum: 2\n" * 2
    made = run.communicators().select("name", "pset", "members").rows()
    assert made == [("everyone", "mpi://WORLD", [0, 1, 2, 3]), ("evens", "mpi://WORLD", [0, 2])]
    profile = run.profile()
    assert not profile["function"].is_in(["MPI_Init", "MPI_Init_thread"]).any()
    assert set(profile.filter(pl.col("code").str.contains("evens"))["rank"]) == {0, 2}
    assert lesson.text("reserve-sizes") == "mpi://WORLD has size 4, and COMM_WORLD 4\n"
    assert re.fullmatch(r"logger on: [\d.]+ µs\nlogger off: [\d.]+ µs\n", lesson.text("immediate"))
    asked = reserving.profile().filter(caller="microseconds_to_ask")
    assert asked.select("rank", "function", "calls").rows() == [(0, "MPI_Comm_rank", 200)]
    logged = reserving.stacks().filter(tool="logger").sort("rank")["calls"]
    assert logged[0] - logged[1] >= 100
    assert lesson.cells_that_warn() == set()


def test_wrong_data(run_all):
    lesson = run_all(8)
    assert lesson.findings() == {
        "types": ["Type mismatch"],
        "orders": ["Layout mismatch"],
        "reuse": ["Buffer modified"],
        "luck": ["Potential deadlock"],
        "exercise": ["Op mismatch"],
    }
    assert "4.9e-324" in lesson.text("types")
    assert lesson.text("orders") == "[[0.0, 1.0], [2.0, 3.0]]\n"
    assert lesson.text("reuse").split() == ["2.0", "2.0"]
    assert sorted(lesson.text("luck").split()) == ["1.0", "2.0"]
    assert lesson.text("findings").split()[::2] == ["error"] * 3 + ["warning"]
    assert lesson.text("solution").split() == ["3.0", "3.0"]
    assert lesson.cells_that_warn() == set()
