"""How the ranks of a launch agree on a recording, and how a script's steps are numbered."""

import os

import pytest

from mpiscope import Error
from mpiscope.launch.mpi import rank_variables
from mpiscope.protocol.test_runs import PhaseEnded
from mpiscope.pytest_plugin import progress
from mpiscope.recording import steps
from mpiscope.run import rendezvous


def test_the_first_rank_claims_and_the_others_get_its_ticket(tmp_path):
    assert rendezvous.claim_or_join(tmp_path / "run", "one") is None
    rendezvous.publish(tmp_path / "run", "one", {"MPISCOPE_RELAY": "ticket"})
    assert rendezvous.claim_or_join(tmp_path / "run", "one") == {"MPISCOPE_RELAY": "ticket"}
    modes = [each.stat().st_mode & 0o077 for each in tmp_path.rglob("*")]
    assert modes == [0, 0, 0]
    with pytest.raises(Error, match="another run"):
        rendezvous.claim_or_join(tmp_path / "run", "two")


def test_the_ticket_of_another_user_is_not_taken(tmp_path, monkeypatch):
    rendezvous.claim_or_join(tmp_path, "one")
    rendezvous.publish(tmp_path, "one", {"LD_PRELOAD": "theirs.so"})
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(Error, match="Choose another output directory"):
        rendezvous.claim_or_join(tmp_path, "one")


@pytest.mark.parametrize(
    ("variables", "is_rank"),
    [
        ({}, False),
        ({"PMI_RANK": "0"}, True),
        ({"SLURM_PROCID": "0", "SLURM_STEP_ID": "2"}, True),
        # A batch script, salloc's shell, and `srun --pty bash`.
        ({"SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}, False),
        ({"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"}, False),
        ({"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1"}, False),
        ({"SLURM_PTY_PORT": "1", "PMI_RANK": "0", "MPI_LOCALNRANKS": "1"}, True),
    ],
)
def test_a_rank_is_told_from_a_shell(monkeypatch, variables, is_rank):
    monkeypatch.setattr(os, "environ", variables)
    assert rank_variables.is_rank() == is_rank


def test_steps_are_listed_in_their_order(tmp_path):
    made = [steps.create_next(tmp_path) for _ in range(11)]
    for step in made[1:]:
        (step / "manifest.json").touch()
    assert [each.name for each in steps.recordings_in(tmp_path)] == [
        f"step-{number}" for number in range(2, 12)
    ]


def test_a_rank_waits_until_the_others_have_ended_that_phase():
    ranks = progress.TestProgress(2)

    def end(rank, test, phase):
        ranks.add(PhaseEnded(rank, test, phase, None, 0))
        ready = sorted(each.rank for each in ranks.ready())
        for each in ready:
            del ranks.waiting[each]
        return ready

    assert end(0, "a", "teardown") == []
    assert (ranks.abandoned(set()), ranks.abandoned({1})) == (False, True)
    # Rank 0 has skipped the test.
    assert end(1, "a", "call") == [1]
    assert end(1, "a", "teardown") == [0, 1]
    # Each has a test that the other lacks.
    assert end(0, "b", "setup") == []
    assert end(1, "c", "setup") == [0, 1]
    ranks.remove_rank(1)
    assert end(0, "b", "call") == [0]
