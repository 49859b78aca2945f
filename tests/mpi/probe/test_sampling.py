"""Samples of real programs. Each repeats its work until the test has seen what it waits for."""

import itertools
import json
import re

import pytest

from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.analysis.hangs.stack_tree import merge_stacks, with_stacks
from mpiscope.analysis.query.paths import frames_of
from mpiscope.probe import files
from mpiscope.recording.reader import Reader

pytestmark = pytest.mark.any_mpi

FUNCTIONS = {each.function: each.name for each in files.functions()}


def read(run, table):
    """Each row has its `frames`, and their functions as one `text`."""
    run.collector.wait_until_ready()
    snapshot = Reader(run.path).snapshot()
    rows = snapshot.table(table).to_dicts()
    frames = {path: frames_of(snapshot, path) for path in {row["path"] for row in rows}}
    for row in rows:
        row["frames"], row["function"] = frames[row["path"]], FUNCTIONS.get(row["function"])
        row["text"] = " ".join(str(frame.function) for frame in row["frames"])
    return rows


def having(rows, pattern, **columns):
    return [r for r in rows if re.fullmatch(pattern, r["text"]) and columns.items() <= r.items()]


def own_code(row):
    return [frame.code for frame in row["frames"] if frame.library is None][-1]


@pytest.fixture(scope="session")
def wait_for(wait_until):
    def wait_for(run, table, *wanted):
        """Gives the first row for each pattern and columns, once the table has them all."""

        def found():
            rows = read(run, table)
            matches = [having(rows, pattern, **columns) for pattern, columns in wanted]
            return all(matches) and [each[0] for each in matches]

        return wait_until(found, what=wanted)

    return wait_for


def test_python(mpi, tmp_path, wait_for):
    with mpi.start("sampling/phases.py", args=[tmp_path / "stop"]) as run:
        computing, napping, reading, native, deep, beside = wait_for(
            run,
            "stack_samples",
            (r"<module> compute spin spin.<locals>.<genexpr>", {"state": "running", "main": True}),
            (r"<module> nap .*nanosleep", {"state": "sleeping", "function": None}),
            (r"<module> read .*read", {"state": "io"}),
            (r"<module> größe .*DOUBLE_sin.*", {"state": "running"}),
            (r"<module> recurse spin", {}),
            (r"work_beside .*DOUBLE_cos.*", {"main": False}),
        )
        (tmp_path / "stop").touch()
        holding, waiting = wait_for(
            run,
            "thread_stacks",
            (r"<module> hold_the_gil fullmatch.*", {"rank": 0, "main": True}),
            (r"<module>", {"rank": 1, "function": "MPI_Barrier"}),
        )
        samples, spent_ns = read(run, "stack_samples"), json.loads(run.stdout)
        hot = run.recording.hotspots(ranks=0, region="nap").filter("main")

    assert own_code(computing) == "sum(number * number for number in range(20))"
    assert [own_code(napping), own_code(reading)] == ["time.sleep(0.02)", "os.read(reader, 1)"]
    assert own_code(beside) == "np.cos(MATRIX)"
    assert {(each.native, each.library) for each in native["frames"][2:4]} == {(True, "numpy")}
    assert own_code(holding) == 're.fullmatch("(a+)+b", "a" * 100)'
    assert (own_code(waiting), waiting["name"]) == ("MPI.COMM_WORLD.Barrier()", "MainThread")
    assert "time.sleep(0.02)" in hot["code"].to_list()
    assert deep["context"] != computing["context"]
    assert not having(samples, r".*(_PyEval|Agent\._serve).*")

    # A starved sampler may miss time, but no time is counted twice or on another line.
    main = sorted(having(samples, ".*", rank=0, main=True), key=lambda row: row["start_ns"])
    assert all(one["end_ns"] < other["start_ns"] + 1e6 for one, other in itertools.pairwise(main))
    for name, true_ns in spent_ns.items():
        rows = having(main, rf"<module> {name}\b.*")
        by_chance_ns = 5 * 4e7 * (sum(row["samples"] for row in rows) + 1) ** 0.5
        assert sum(row["time_ns"] for row in rows) < true_ns + by_chance_ns


@pytest.mark.parametrize("optimization", ["-O0", "-O2"])
def test_c(mpi, tmp_path, wait_for, optimization):
    program = mpi.compile("sampling/phases.c", flags=[optimization, "-lm"])
    with mpi.start(program, args=[tmp_path / "stop"]) as run:
        *working, waiting = wait_for(
            run,
            "stack_samples",
            (r"main compute \w+", {"state": "running", "rank": 0}),
            (r"main sort .*qsort.* compare", {}),
            (r"main nap usleep", {"state": "sleeping"}),
            (r"main wait_for_rank_0", {"rank": 1, "function": "MPI_Barrier"}),
        )
        (tmp_path / "stop").touch()
        joining, _ = wait_for(
            run,
            "thread_stacks",
            (r"main \w*pthread\w*join\w*", {"rank": 0, "main": True, "state": "sleeping"}),
            (r"work_forever compute.*", {"rank": 0, "main": False}),
        )
    assert [own_code(row) for row in working[::2]] == ["sum += sin(i);", "usleep(20000);"]
    assert own_code(waiting) == "MPI_Barrier(MPI_COMM_WORLD);"
    assert own_code(joining) == "pthread_join(thread, NULL);"


def test_a_hang_names_the_line_of_a_rank_that_holds_the_gil(mpi, wait_until):
    source = """
import re
from mpi4py import MPI
def parse(): re.fullmatch("(a+)+b", "a" * 100)
if MPI.COMM_WORLD.rank == 1: parse()
MPI.COMM_WORLD.Barrier()
"""
    with mpi.start(mpi.script(source)) as run:
        run.collector.wait_until_ready()
        [hang] = wait_until(lambda: find_hangs(Reader(run.path).snapshot()), what="the hang")
    assert "Rank 1 is still computing (program.py, line 4)" in hang.finding.message
    assert re.search(r"Rank 1:\n.*line 5.*\n +parse .*line 4", with_stacks(hang))
    # The text folds this frame away if the sample has enough native ones below it.
    below = merge_stacks([hang]).chief[0].steps[2]
    assert (below.function, below.library) == ("fullmatch", "re")


def test_a_program_notices_no_signal(mpi, tmp_path, wait_for):
    program = mpi.compile("sampling/habits.c")
    run = mpi.start(program, ranks=1, args=[tmp_path / "stop"], sample_rate=1000)
    wait_for(run, "stack_samples", ("main compute", {}))
    (tmp_path / "stop").touch()
    run.wait()
    noticed = ["handled 1 of 27", "pending -1", "failed 0", "child 7", "cancelled 1"]
    assert (run.status, run.stdout.splitlines()) == (7, noticed), run.stderr
    assert run.recording.info()["sample_rate"] == 1000


def test_a_rate_of_zero_turns_it_off(mpi):
    source = "from mpi4py import MPI\nprint(repr(open('/proc/self/timers').read()))\n"
    run = mpi.watch(mpi.script(source), ranks=1, sample_rate=0)
    assert (run.status, run.stdout) == (0, "''\n"), run.stderr
    assert read(run, "stack_samples") == []
    assert run.recording.info()["sample_rate"] == 0
