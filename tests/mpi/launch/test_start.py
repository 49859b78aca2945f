"""`mpiscope.start` outside a notebook."""

import os
import warnings

import ipyparallel as ipp
import pytest

import mpiscope
from mpiscope.launch.ipyparallel.engines import Engines

SETUP = "from mpi4py import MPI\ncomm = MPI.COMM_WORLD"


@pytest.fixture(scope="module")
def earlier_processes(footprint):
    return footprint(os.getpid()).processes


@pytest.fixture(scope="module")
def scope(mpi, tmp_path_factory, earlier_processes):
    """The last test that uses it restarts and closes it."""
    output = tmp_path_factory.mktemp("start")
    with mpiscope.start(2, output=output, thread_level="serialized") as scope:
        scope.client[:].execute(SETUP).get(30)
        yield scope


def last_cell(scope):
    return scope.regions().sort("start_ns")["name"][-1]


def states(scope):
    return scope.ranks()["state"].to_list()


def test_engines_have_the_thread_level_asked_for(scope):
    view = scope.client[:]
    view.execute("kept = MPI.Query_thread() == MPI.THREAD_SERIALIZED").get(30)
    assert view["kept"] == [True, True]


def test_each_run_of_a_cell_is_a_region_with_its_code(scope):
    names = []
    for count in (3, 5):
        scope.client[:].execute(f"\nfor _ in range({count}):\n    comm.Barrier()").get(30)
        names.append(last_cell(scope))
    assert int(names[1].split()[1]) == int(names[0].split()[1]) + 1
    for name, count in zip(names, (3, 5), strict=True):
        profile = scope.profile(region=name).select("rank", "file", "line", "code", "calls")
        assert profile.sort("rank").rows() == [
            (r, name, 2, "comm.Barrier()", count) for r in (0, 1)
        ]


def test_a_cell_has_one_number_after_some_engines_ran_more(scope):
    scope.client[0].execute("pass").get(30)
    scope.client[:].execute("pass").get(30)
    assert scope.regions().filter(name=last_cell(scope))["rank"].sort().to_list() == [0, 1]


def test_an_applied_function_shows_its_own_line(scope):
    @ipp.interactive
    def exchange():
        from mpi4py import MPI

        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bytearray(3), MPI.BOR)

    regions = scope.regions().height
    scope.client[:].apply_sync(exchange)
    sites = scope.profile().filter(function="MPI_Allreduce")
    assert [os.path.basename(file) for file in sites["file"]] == ["test_start.py"] * 2
    assert set(sites["code"]) == {"MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bytearray(3), MPI.BOR)"}
    assert scope.regions().height == regions


@pytest.mark.parametrize("kind", ["cell", "function"])
def test_states_follow_the_users_work(scope, kind, tmp_path, wait_until):
    code = (
        "import os, time\n"
        f"os.mkdir({str(tmp_path)!r} + f'/began {{comm.rank}}')\n"
        f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)\n"
        "1 / comm.rank"
    )
    view = scope.client[:]
    result = view.execute(code) if kind == "cell" else view.apply_async(_run, code)
    wait_until(lambda: len(list(tmp_path.glob("began *"))) == 2)
    during = states(scope)
    (tmp_path / "go").touch()
    assert during == ["computing"] * 2
    result.wait(30)
    assert states(scope) == ["failed", "idle"]
    assert "ZeroDivisionError" in scope._snapshot().table("ranks").sort("rank")["error"][0]

    Engines(scope.client).apply(os.getpid)
    assert states(scope) == ["failed", "idle"], "mpiscope's own request is not the user's work"
    view.apply_sync(os.getpid)
    assert states(scope) == ["idle", "idle"]


@ipp.interactive
def _run(code):
    exec(code, globals())


def test_a_rank_that_takes_an_interrupt_late_runs_the_next_cell(scope, tmp_path, wait_until):
    # Rank 1 is sent each cell first, so that it has it queued when rank 0 releases it.
    view = scope.client[[1, 0]]
    code = (
        "import os, time\n"
        "if comm.rank: comm.Recv(bytearray(1))\n"
        f"else: os.mkdir({str(tmp_path / 'asleep')!r}); time.sleep(600)\n"
        "time.sleep(600)"
    )
    view.execute(code, silent=False)
    wait_until(lambda: (tmp_path / "asleep").exists() and states(scope)[1] == "in_mpi")
    scope.client.send_signal("SIGINT", block=True)
    following = "ran = True\nif not comm.rank: time.sleep(0.2); comm.Send(b'x', 1)"
    view.execute(following, silent=False).get(30)
    assert view.apply_sync(_run, "ran") == [None, None]


@pytest.mark.any_mpi
def test_a_cell_that_an_engine_skips_is_reported(scope, capsys):
    view = scope.client[[1, 0]]
    fails = "if comm.rank: comm.Recv(bytearray(1)); 1 / 0"
    view.execute(fails, silent=False)
    following = "import time\nif not comm.rank: time.sleep(0.2); comm.Send(b'x', 1)"
    view.execute(following, silent=False).get(30)
    # The client has dealt with the replies above before it takes these.
    view.apply_sync(os.getpid)
    assert f"Not every engine ran {last_cell(scope)}." in capsys.readouterr().err


@pytest.mark.any_mpi
def test_the_directory_of_an_open_scope_is_not_to_be_removed(scope):
    with pytest.raises(mpiscope.Error, match=r"still open.*another output.*restart\(\)\.$"):
        mpiscope.start(2, output=scope.path)
    assert scope.client[:].apply_sync(abs, -1) == [1, 1]


def test_restart_frees_a_blocked_cell_and_close_leaves_nothing(
    scope, earlier_processes, capsys, footprint, wait_until
):
    def hang(generation):
        cell = client[:].execute(f"{SETUP}\ncomm.Bcast(bytearray(1))\ncomm.Recv(bytearray(1))")
        functions = lambda: scope.ranks().filter(generation=generation)["function"]  # noqa: E731
        wait_until(lambda: functions().to_list() == ["MPI_Recv"] * 2)
        return cell, footprint(os.getpid(), without=earlier_processes)

    client = scope.client
    blocked, first = hang(generation=0)
    scope.restart()
    with pytest.raises(ipp.CompositeError, match="EngineError"):
        blocked.get(30)
    assert "variables and imports are gone" in capsys.readouterr().err
    assert scope.client is client
    check = "facts = 'comm' in dir(), MPI.Query_thread() == MPI.THREAD_SERIALIZED"
    client[:].execute(check).get(30)
    assert client[:]["facts"] == [(False, True)] * 2

    _, second = hang(generation=1)
    scope.close()
    assert first.remains() + second.remains() == []
    calls = scope.profile().filter(function="MPI_Bcast").select("generation", "rank", "calls")
    assert sorted(calls.rows()) == [(0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 1)]
    with pytest.raises(mpiscope.Error, match="closed"):
        scope.restart()


def test_init_false_leaves_mpi_to_the_user(mpi, tmp_path):
    with mpiscope.start(2, output=tmp_path, init=False) as scope:
        view = scope.client[:]
        view.execute("from mpi4py import MPI\nearly = MPI.Is_initialized()").get(30)
        assert view["early"] == [False, False]
        view.execute("MPI.Init()\nMPI.COMM_WORLD.Barrier()\nMPI.Finalize()").get(60)
        with pytest.raises(mpiscope.Error, match="watched already"):
            mpiscope.attach(scope.client)
    with warnings.catch_warnings(action="error"):
        barriers = scope.profile().filter(function="MPI_Barrier")
    assert sorted(barriers.select("rank", "file", "line").rows()) == [
        (0, "cell 2", 2),
        (1, "cell 2", 2),
    ]
    assert states(scope) == ["finished"] * 2
