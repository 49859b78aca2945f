"""`mpiscope.start` in a real Jupyter kernel."""

import os
import signal

import pytest

import mpiscope

START = "import mpiscope\nscope = mpiscope.start(2)"
HANG = "%%px\nMPI.COMM_WORLD.Recv(bytearray(1))"
RESTART_ON_REQUEST = """
import os, threading, time

def restart_on_request():
    global found
    while not os.path.exists({request!r}):
        time.sleep(0.05)
    found = scope.diagnose()[0]
    scope.restart()

restarter = threading.Thread(target=restart_on_request)
restarter.start()
"""
RAISES_ON_ONE = """%%px --out blocked
from mpi4py import MPI
1 / (MPI.COMM_WORLD.rank - 1)
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bytearray(1), MPI.BOR)
"""
CRASHES_ON_ONE = """%%px
import ctypes
if MPI.COMM_WORLD.rank == 1:
    ctypes.string_at(0)
MPI.COMM_WORLD.Barrier()
"""

pytestmark = pytest.mark.any_mpi


@pytest.fixture(scope="module")
def kernel(start_kernel, tmp_path_factory):
    """The last test kills it."""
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


def recorded(kernel, file):
    return kernel.value(
        f"scope._snapshot().table('sources').filter(file={file!r})['text'].to_list()"
    )


def test_the_text_of_cells_is_recorded(kernel):
    function = "def scatter():\n    MPI.COMM_WORLD.Scatter(bytearray(2), bytearray(1))\n"
    defined, _ = kernel.run(function)
    kernel.run("from mpi4py import MPI\nscope.client[:].apply_sync(scatter)")
    ran, _ = kernel.run("%%px\nfrom mpi4py import MPI\nMPI.COMM_WORLD.Dup().Free()")
    assert recorded(kernel, f"cell {defined}") == [function]
    assert recorded(kernel, f"cell {ran}") == [
        "from mpi4py import MPI\nMPI.COMM_WORLD.Dup().Free()\n"
    ]


def test_an_edited_module_shows_the_lines_that_the_engines_have_loaded(kernel, tmp_path):
    module = tmp_path / "edited.py"
    first = "def gather(comm):\n    comm.Gather(bytearray(1), bytearray(2))\n"
    second = "# A new line.\n" + first.replace("bytearray(1)", "b'x'")
    module.write_text(first)
    kernel.run(f"%%px\nimport sys\nsys.path.append({str(tmp_path)!r})\nimport edited")
    kernel.run("scope.ranks()")
    module.write_text(second)
    call = "from mpi4py import MPI\nedited.gather(MPI.COMM_WORLD)"
    kernel.run(f"%%px\n{call}")
    kernel.run(f"%%px\nimport importlib\nimportlib.reload(edited)\n{call}")
    assert {row[2:4] for row in sites(kernel, "MPI_Gather")} == {
        (2, "comm.Gather(bytearray(1), bytearray(2))"),
        (3, "comm.Gather(b'x', bytearray(2))"),
    }
    assert recorded(kernel, str(module)) == [first, second]


def test_the_blocked_cell_shows_the_finding_and_a_restart_releases_it(kernel, tmp_path):
    def restart_once_reported(text):
        if "missing rank" in text:
            (tmp_path / "restart").touch()

    kernel.run(RESTART_ON_REQUEST.format(request=str(tmp_path / "restart")))
    number, text = kernel.run(RAISES_ON_ONE, fails=True, on_output=restart_once_reported)
    assert "mpiscope: Suspected missing rank. Rank 0 has waited" in text
    assert (
        f"in Allreduce (cell {number}, line 3: `{RAISES_ON_ONE.splitlines()[-1][:59]}…`). "
        "Rank 1 never got there: it raised ZeroDivisionError (division by zero) at "
        f"cell {number}, line 2 (`1 / (MPI.COMM_WORLD.rank - 1)`)."
    ) in text
    assert "A restart ended this cell" in text
    # The new engines are not up yet.
    _, text = kernel.run("%%px\nprint('sum', MPI.COMM_WORLD.allreduce(1))")
    assert text.count("sum 2") == 2
    kernel.run("restarter.join()")
    errors = kernel.value("sorted(each[0] for each in blocked.exception().elist)")
    assert errors == ["EngineError", "ZeroDivisionError"]
    assert kernel.value("found.certain, found.ranks, found.culprits") == (False, (0,), (1,))

    kernel.run("%%px\nMPI.COMM_WORLD.Barrier()")
    assert "missing_rank" not in kernel.value("[each.kind for each in scope.diagnose()]")
    assert 1 in kernel.value("set(scope.waits()['generation'])")
    _, text = kernel.run("%%px\nprint('size', MPI.COMM_WORLD.size)")
    assert text.count("size 2") == 2


def test_a_cell_that_crashes_says_so(kernel):
    _, text = kernel.run(CRASHES_ON_ONE, fails=True)
    assert "The engines ended during this cell" in text
    assert "Segmentation fault" in text.partition("The launcher's output ends with")[2]
    _, text = kernel.run("%%px\npass", fails=True)
    assert "restart() starts new engines" in text
    kernel.run("scope.restart()")


def test_running_the_start_cell_again_leaks_no_cluster(kernel, footprint):
    earlier = footprint(kernel.pid)
    _, text = kernel.run(START)
    assert "Closed the earlier scope" in text
    # From Python 3.14 on, the lock of %%px's progress bar starts one such process in a kernel.
    assert [each for each in earlier.remains() if "resource_tracker" not in each] == []
    _, text = kernel.run("%%px\nprint('size', MPI.COMM_WORLD.size)")
    assert text.count("size 2") == 2


def test_nothing_outlives_a_killed_kernel(kernel, footprint, wait_until):
    kernel.run("scope")
    run = mpiscope.open(kernel.value("str(scope.path)"))
    files = kernel.value("list(scope.client.cluster.controller.connection_files.values())")
    kernel.begin(HANG)
    wait_until(lambda: run.ranks()["function"].to_list()[-2:] == ["MPI_Recv"] * 2)
    running = footprint(kernel.pid)
    assert running.remains()
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not running.remains(), what="the cluster and its shared memory to go")
    assert not any(map(os.path.exists, files))
    assert not run._snapshot().live
