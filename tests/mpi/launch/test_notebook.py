"""`mpiscope.start` in a real Jupyter kernel."""

import os
import signal

import pytest

import mpiscope

START = "import mpiscope\nscope = mpiscope.start(2)"
HANG = "%%px\nMPI.COMM_WORLD.Recv(bytearray(1))"
RESTART_WHEN_HUNG = """
import threading, time

def restart_when_hung():
    while scope.ranks()["function"].to_list() != ["MPI_Recv"] * 2:
        time.sleep(0.05)
    scope.restart()

restarter = threading.Thread(target=restart_when_hung)
restarter.start()
"""


@pytest.fixture(scope="module")
def kernel(start_kernel, tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run(START)
        yield kernel


def sites(kernel, function):
    table = f"scope.profile().filter(function={function!r})"
    return kernel.value(f"sorted({table}.select('rank', 'file', 'line', 'code', 'calls').rows())")


def test_cells_have_the_notebooks_numbers(kernel):
    cell = "%%px\ncomm = MPI.COMM_WORLD\ncomm.Barrier()"
    first, _ = kernel.run(cell)
    kernel.run("'a cell that stays in the notebook'")
    second, _ = kernel.run(cell)
    names = [f"cell {first}", f"cell {second}"]
    assert sites(kernel, "MPI_Barrier") == [
        (rank, name, 2, "comm.Barrier()", 1) for rank in (0, 1) for name in names
    ]
    assert kernel.value("scope.regions().filter(rank=0)['name'].to_list()")[-2:] == names


def test_an_applied_function_shows_the_cell_that_defined_it(kernel):
    defined, _ = kernel.run("def share():\n    MPI.COMM_WORLD.Bcast(bytearray(2))")
    kernel.run("scope.client[:].apply_sync(share)")
    assert sites(kernel, "MPI_Bcast") == [
        (rank, f"cell {defined}", 2, "MPI.COMM_WORLD.Bcast(bytearray(2))", 1) for rank in (0, 1)
    ]


def test_restart_releases_the_blocked_cell_and_px_goes_on(kernel):
    kernel.run(RESTART_WHEN_HUNG)
    kernel.run(HANG.replace("%%px", "%%px --out blocked"), fails=True)
    kernel.run("restarter.join()")
    assert kernel.value("[each[0] for each in blocked.exception().elist]") == ["EngineError"] * 2
    _, text = kernel.run("%%px\nprint('size', MPI.COMM_WORLD.size)")
    assert text.count("size 2") == 2


def test_running_the_start_cell_again_leaks_no_cluster(kernel, footprint):
    earlier = footprint(kernel.pid)
    _, text = kernel.run(START)
    assert "Closed the earlier scope" in text
    assert earlier.remains() == []
    _, text = kernel.run("%%px\nprint('size', MPI.COMM_WORLD.size)")
    assert text.count("size 2") == 2


def test_nothing_outlives_a_killed_kernel(start_kernel, tmp_path, footprint, wait_until):
    with start_kernel(tmp_path) as kernel:
        kernel.run(f"{START}\nscope")
        run = mpiscope.open(kernel.value("str(scope.path)"))
        files = kernel.value("list(scope.client.cluster.controller.connection_files.values())")
        kernel.begin(HANG)
        wait_until(lambda: run.ranks()["function"].to_list() == ["MPI_Recv"] * 2)
        running = footprint(kernel.pid)
        assert running.remains()
        os.kill(kernel.pid, signal.SIGKILL)
        wait_until(lambda: not running.remains(), what="the cluster and its segments to go")
    assert not any(map(os.path.exists, files))
    assert not run._snapshot().live
