"""Compiled programs on MPI 5's standard ABI. `make test-mpi-abi` runs all of tests/mpi on it."""

import polars as pl
import pytest

import mpiscope
from mpiscope.recording.reader import Reader

TOOL = """
#include <stdio.h>
#include "mpiscope_tool.h"

static MPISCOPE_HOOK_Send(say_send) {
    printf("tool: %d to %s\\n", count, dest == MPI_PROC_NULL ? "nobody" : "a rank");
    return MPISCOPE_NEXT(tool, Send)(buf, count, datatype, dest, tag, comm);
}

static void say_event(void *instance, void *registration, mpiscope_safety safety, void *data) {
    printf("event: %d\\n", (int)safety == MPI_T_CB_REQUIRE_MPI_RESTRICTED);
}

static int init(mpiscope_tool *tool) {
    const mpiscope_mpit_table *mpit = mpiscope_mpit(tool);
    int provided, index;
    void *registration;
    mpiscope_safety safety = (mpiscope_safety)MPI_T_CB_REQUIRE_THREAD_SAFE;
    return mpit->init_thread(MPI_THREAD_SERIALIZED, &provided) ||
           mpit->event_get_index("mpiscope_message_sent", &index) ||
           mpit->event_handle_alloc(index, NULL, MPI_INFO_NULL, &registration) ||
           mpit->event_register_callback(registration, safety, MPI_INFO_NULL, NULL, say_event) ||
           MPISCOPE_INTERCEPT(tool, Send, say_send);
}

MPISCOPE_TOOL("teller", init)
"""


@pytest.fixture(scope="module")
def run(standard_abi):
    tool = standard_abi.compile(TOOL, shared=True, flags=["-I", mpiscope.get_include()])
    program = standard_abi.compile("compiled/every_kind.c")
    done = standard_abi.watch(program, tools=[str(tool)], cvars={"MPIR_CVAR_BCAST_MIN_PROCS": 3})
    assert done.status == 0, done.stderr
    return done


def test_calls_have_their_lines_peers_and_bytes(run):
    calls = run.recording.calls(ranks=[1]).filter(pl.col("line").is_in([11, 12, 17, 25]))
    assert calls.select("function", "peer", "tag", "sent_bytes", "received_bytes").rows() == [
        ("MPI_Send", None, 1, 0, 0),
        ("MPI_Allreduce", None, None, 8, 8),
        ("MPI_Recv", 0, 5, 0, 12),
        ("MPI_Neighbor_alltoall", None, None, 8, 8),
    ]
    assert run.recording.info()["abi"] == "mpi_abi"
    levels = Reader(run.path).snapshot().table("ranks")["thread_level"]
    assert levels.to_list() == ["serialized"] * 2


def test_errors_are_stored_and_explained_by_name(run):
    failed = run.recording.calls().drop_nulls("error_class")
    assert failed.select("function", "error_class").rows() == [
        ("MPI_Waitall", "MPI_ERR_IN_STATUS"),
        ("MPI_Recv", "MPI_ERR_COUNT"),
    ]
    snapshot = Reader(run.path).snapshot()
    stored = snapshot.table("error_classes")["error_class"]
    assert set(stored) == {"MPI_ERR_IN_STATUS", "MPI_ERR_COUNT"}
    [arguments] = snapshot.table("faults").filter(error="MPI_ERR_COUNT")["arguments"].to_list()
    assert arguments[1:] == [
        *("count=-1", "datatype=MPI_INT", "source=-3 (MPI_PROC_NULL)", "tag=-2 (MPI_ANY_TAG)"),
        *("comm=MPI_COMM_WORLD", "status=MPI_STATUS_IGNORE"),
    ]
    messages = {each.kind: each.message for each in run.recording.diagnose()}
    assert "had room for 4 bytes, but rank 0 sent 16 bytes" in messages["truncated_receive"]


def test_a_c_tool_gets_calls_and_events_in_the_abis_numbers(run):
    assert sorted(run.stdout.splitlines()) == [
        *("event: 1", "event: 1", "tool: 3 to a rank", "tool: 4 to a rank"),
        *("tool: 8 to nobody", "tool: 8 to nobody"),
    ]


def test_a_fatal_error(standard_abi):
    run = standard_abi.watch(standard_abi.compile("checks/endings.c"), args=["fatal"])
    [error] = [each for each in run.recording.diagnose() if each.severity == "error"]
    assert (error.kind, error.culprits) == ("mpi_error", (1,))
    assert "MPI_ERR_COUNT" in error.message
    assert "and MPI ended the job. It gave count=-2." in error.message


def test_a_deadlock(standard_abi, tmp_path, wait_until):
    with standard_abi.start(standard_abi.compile("hung/stuck.c"), args=[tmp_path]) as run:
        [hang] = wait_until(lambda: [each for each in run.recording.diagnose() if each.certain])
    assert "Recv (stuck.c, line 8)" in hang.message
    assert "Barrier (stuck.c, line 9)" in hang.message
