"""Faults that are found with no buffer read."""

import pytest

import mpiscope


@pytest.fixture(scope="module")
def wrong(mpi, faults_of):
    return faults_of(mpi.watch("checks/wrong.py", 3).recording, "wrong.py")


def test_a_message_read_as_another_type(wrong):
    found = wrong.one("type_mismatch", "message: sent", "message: read")
    assert (found.ranks, found.severity) == ((0, 1), "error")
    assert "Rank 0 sent int64 with Send (wrong.py" in found.message
    assert "rank 1 read it as float64 with Recv (wrong.py" in found.message
    assert "same dtype" in found.message


def test_a_fault_that_repeats_is_one_finding_with_its_count(wrong):
    found = wrong.one("type_mismatch", "repeated: sent", "repeated: read")
    assert "This happened 1,000 times." in found.message


def test_a_struct_is_compared_member_by_member(wrong):
    found = wrong.one("type_mismatch", "struct: sent", "struct: read")
    assert "sent float32" in found.message
    assert "from byte 8 on" in found.message


def test_bytes_against_a_type_are_a_warning(wrong):
    assert wrong.one("type_mismatch", "bytes: sent", "bytes: read").severity == "warning"


def test_a_persistent_send_into_a_matched_receive(wrong):
    assert wrong.one("type_mismatch", "persistent: sent", "persistent: read").ranks == (0, 2)


def test_one_wrong_step_among_other_collectives(wrong):
    found = wrong.one("type_mismatch", "one step")
    assert "Rank 0 sent float64" in found.message
    assert "rank 2 read it as int64" in found.message
    assert "times" not in found.message


def test_operations_that_differ(wrong):
    found = wrong.one("op_mismatch", "operation")
    assert (found.ranks, found.culprits) == ((0, 1, 2), (1,))
    assert "Ranks 0 and 2 gave MPI_SUM" in found.message


def test_counts_that_differ(wrong):
    found = wrong.one("count_mismatch", "count")
    assert "Rank 0 sent 3 \u00d7 float64" in found.message
    assert "rank 2 expected 4 \u00d7 float64" in found.message
    found = wrong.one("count_mismatch", "varying")
    assert "Rank 2 sent 2 \u00d7 float64" in found.message
    assert "rank 0 expected 3 \u00d7 float64" in found.message


def test_an_error_that_was_caught(wrong):
    found = wrong.one("mpi_error", "argument")
    assert (found.ranks, found.severity) == ((1,), "error")
    assert "MPI_ERR_RANK" in found.message
    assert "It gave dest=7, and communicator" in found.message
    assert "has ranks 0, 1 and 2. This happened 2 times." in found.message


def test_runs_that_needed_luck(wrong):
    found = wrong.one("potential_deadlock", "head to head")
    assert found.ranks == (0, 1)
    assert "because MPI buffered a send" in found.message
    found = wrong.one("potential_deadlock", "crossed: broadcast", "crossed: receive")
    assert "because a collective returned" in found.message


def test_objects_that_pile_up(wrong):
    assert "120 communicators each" in wrong.one("leaked_object", "communicators").message
    assert "1,200 datatypes each" in wrong.one("leaked_object", "datatypes").message


def test_a_sender_far_ahead(wrong):
    found = wrong.one("message_backlog", "backlog: sent", "backlog: read")
    assert found.culprits == (2,)
    assert "At least 1,500 messages" in found.message


def test_nothing_else_is_found(wrong):
    named = {site.line for each in wrong.all for site in each.sites}
    assert named == set(wrong.lines.values())
    assert wrong.gaps == []


def test_what_is_left_over_at_the_end(mpi, faults_of):
    if mpi.vendor == "Intel MPI":
        pytest.skip("on Intel MPI this program hangs, also unwatched")
    found = faults_of(mpi.watch("checks/left_over.py").recording, "left_over.py")
    assert "gave rank 0 as the root" in found.one("collective_mismatch", "root").message
    assert found.one("collective_mismatch", "alone").culprits == (1,)
    unreceived = found.one("unreceived_message", "unreceived: sent", "unreceived: read")
    assert "Rank 1 never received 3 messages that rank 0 sent with tag 7" in unreceived.message


FLOODING = """
import numpy as np
from mpi4py import MPI
world = MPI.COMM_WORLD
data = np.zeros(1, "if"[world.rank])
for _ in range(20_000):
    world.Recv(data, 0) if world.rank else world.Send(data, 1)
"""


@pytest.mark.any_mpi
def test_the_count_is_exact_though_records_were_lost(mpi):
    run = mpi.record(mpi.script(FLOODING), env={"MPISCOPE_RING_RECORDS": "16"})
    with pytest.warns(mpiscope.IncompleteWarning):
        assert run.messages().height < 20_000
    [found] = [each for each in run.diagnose() if each.severity == "error"]
    assert found.kind == "type_mismatch"
    assert "This happened 20,000 times." in found.message


PILING = """
import os, sys, time
from mpi4py import MPI
requests = [MPI.COMM_SELF.irecv(bytearray(8)) for _ in range(1100)]
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""


@pytest.mark.any_mpi
def test_requests_that_pile_up_show_while_the_job_runs(mpi, wait_until, tmp_path):
    run = mpi.start(mpi.script(PILING), 1, args=[tmp_path / "never"]).recording
    wait_until(lambda: run._snapshot().table("objects").height)
    [found] = [each for each in run.diagnose() if each.kind == "leaked_object"]
    assert found.message.startswith(
        "Rank 0 holds 1,100 pending requests from irecv (program.py, line 4)"
    )


SOLVER = """
import numpy as np
def share(comm, values):
    comm.Bcast(values)
"""
USING_SOLVER = """
import numpy as np, solver
from mpi4py import MPI
solver.share(MPI.COMM_WORLD, np.zeros(1, "if"[MPI.COMM_WORLD.rank]))
"""


@pytest.mark.any_mpi
def test_a_fault_inside_a_library_names_it(mpi, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "solver.py").write_text(SOLVER)
    run = mpi.record(mpi.script(USING_SOLVER), env={"PYTHONPATH": str(packages)})
    [found] = [each for each in run.diagnose() if each.severity == "error"]
    assert "solver's Bcast (program.py, line 4)" in found.message
    assert "inside the library solver" in found.message


SKIPPING = """
import numpy as np
from mpi4py import MPI
world = MPI.COMM_WORLD
file = MPI.File.Open(world, "rows", MPI.MODE_CREATE | MPI.MODE_WRONLY)
if world.rank != 1:
    file.Write_at_all(8 * world.rank, np.ones(1))
file.Close()
"""


def test_a_rank_that_leaves_out_a_collective_write(mpi, wait_until):
    """The job hangs on one library, and runs to its end on another."""
    run = mpi.start(mpi.script(SKIPPING)).recording

    def have_met():
        uses = run._snapshot().table("signature_uses")
        return uses.drop_nulls("tag")["rank"].n_unique() == 2

    wait_until(have_met)
    [found] = [each for each in run.diagnose() if each.kind == "collective_mismatch"]
    assert found.certain
    assert found.message.startswith(
        "Rank 0 called Write_at_all (program.py, line 7), and rank 1 called Close (program.py, "
        "line 8), as collective call number 1 on one file."
    )
