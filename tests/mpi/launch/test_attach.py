"""`mpiscope.attach` on a cluster that mpiscope did not start."""

import contextlib
import os

import ipyparallel as ipp
import pytest

import mpiscope
from mpiscope.launch.ipyparallel import engines
from mpiscope.launch.ipyparallel.cluster_settings import FAST_HEARTBEAT, FAST_HEARTBEAT_OF_ENGINES
from mpiscope.launch.mpi.launcher import find_launcher
from mpiscope.launch.reaper import JobReaper
from mpiscope.recording.reader import Reader

SETUP = """\
from mpi4py import MPI
comm = MPI.COMM_WORLD
def pass_on():
    if comm.rank == 0:
        comm.Send(bytearray(24), 1)
    else:
        comm.Recv(bytearray(24), 0)
"""


@ipp.interactive
def condition():
    """All that attaching may change in an engine."""
    import ctypes
    import threading
    from pathlib import Path

    from IPython import get_ipython
    from mpi4py import MPI

    shell = get_ipython()
    send = ctypes.cast(ctypes.CDLL(MPI.__file__).MPI_Send, ctypes.c_void_p).value
    return {
        "names": sorted(name for name in shell.user_ns if not name.startswith("_")),
        "hooks": [
            sorted(k for k, v in vars(o).items() if callable(v))
            for o in (shell.kernel, shell.compile)
        ],
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "level": MPI.Query_thread(),
        "send": send,
        "timers": Path("/proc/self/timers").read_text(),
    }


@pytest.fixture(scope="module")
def client(mpi):
    launcher = find_launcher(2)
    # Ids that run against the ranks, since nothing promises that they agree.
    reverse = 'exec "$@" --IPEngine.id=$((9 - ${PMIX_RANK:-$PMI_RANK}))'
    cluster = ipp.Cluster(engines="mpi", n=2, controller_args=list(FAST_HEARTBEAT))
    with contextlib.ExitStack() as stack:
        reaper = stack.enter_context(contextlib.closing(JobReaper()))
        stack.callback(cluster.stop_cluster_sync)
        cluster.start_controller_sync()
        reaper.track_process(cluster.controller.pid)
        cluster.start_engines_sync(
            mpi_cmd=list(launcher.command),
            mpi_args=["sh", "-c", reverse, "sh"],
            engine_args=[FAST_HEARTBEAT_OF_ENGINES],
            environment=dict(launcher.environment),
        )
        reaper.track_process(cluster.engine_set.pid)
        client = stack.enter_context(contextlib.closing(cluster.connect_client_sync()))
        client.wait_for_engines(2, timeout=90, interactive=False)
        client[:].execute(SETUP).get(30)
        reaper.track_shared_memory()
        yield client


def test_attach_watches_and_close_leaves_the_engines_as_they_were(client, tmp_path, footprint):
    view = client[:]
    assert (client.ids, view["comm.rank"]) == ([8, 9], [1, 0])
    before, processes = view.apply_sync(condition), footprint(os.getpid()).processes
    for count in (1, 2):
        history = list(client.history)
        with mpiscope.attach(client, output=tmp_path / str(count)) as scope:
            assert client.history == history
            assert scope.ranks()["state"].to_list() == ["idle", "idle"]
            during = view.apply_sync(condition)
            assert [engine["names"] for engine in during] == [engine["names"] for engine in before]
            view.execute(f"for _ in range({count}): pass_on()").get(30)
            with pytest.raises(mpiscope.Error, match="were attached"):
                scope.restart()
            ours = footprint(os.getpid(), without=processes)
        assert ours.remains() == []
        assert view.apply_sync(condition) == before
        view.execute("pass_on()").get(30)

        matrix = scope.comm_matrix().select("source", "dest", "messages", "bytes")
        assert matrix.rows() == [(0, 1, count, 24 * count)]
        send = scope.profile(region="cell 1").filter(function="MPI_Send").row(0, named=True)
        assert (send["rank"], send["line"], send["code"]) == (0, 5, "comm.Send(bytearray(24), 1)")
        assert send["file"].startswith("earlier cell ")


def test_cells_are_sampled_without_the_engine_s_frames(client, tmp_path, wait_until):
    stop = tmp_path / "stop"
    cell = f"import os, time\nwhile not os.path.exists({str(stop)!r}):\n    time.sleep(0.05)"
    with mpiscope.attach(client, output=tmp_path / "run", sample_rate=200) as scope:

        def table(name):
            return Reader(scope.path).snapshot().table(name)

        running = client[:].execute(cell)
        wait_until(lambda: table("paths").filter(code="time.sleep(0.05)").height)
        stop.touch()
        running.get(30)
        wait_until(lambda: table("thread_stacks").is_empty())
    outermost = table("paths").filter(parent=0).join(table("stack_samples"), on="path")
    assert set(outermost["library"]).isdisjoint({"IPython", "ipykernel", "ipyparallel", "runpy"})
    assert outermost["main"].all()
    assert table("paths").filter(code="time.sleep(0.05)")["file", "parent"].rows() == [
        ("cell 1", 0)
    ]
    assert scope.info()["sample_rate"] == 200


def test_a_second_attach_takes_over(client, tmp_path):
    first = mpiscope.attach(client, output=tmp_path / "first")
    with mpiscope.attach(client, output=tmp_path / "second") as second:
        first.close()
        client[:].execute("pass_on()").get(30)
        assert second.comm_matrix()["messages"].to_list() == [1]
    assert first.comm_matrix().is_empty()


def test_busy_engines_are_named_and_left_alone(client, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "_ANSWER_TIMEOUT_S", 0.2)
    before = client[:].apply_sync(condition)
    go = tmp_path / "go"
    exists = f"__import__('os').path.exists({str(go)!r})"
    busy = client[9].execute(f"while not {exists}: __import__('time').sleep(0.01)")
    with pytest.raises(mpiscope.Error, match=r"Engines \[.*9\] did not answer"):
        mpiscope.attach(client, output=tmp_path / "run")
    go.touch()
    busy.get(30)
    assert client[:].apply_sync(condition) == before
    assert not (tmp_path / "run").exists()


def test_a_view_is_not_a_client(client):
    with pytest.raises(mpiscope.Error, match=r"not DirectView\. Pass view\.client"):
        mpiscope.attach(client[:])
