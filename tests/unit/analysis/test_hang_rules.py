"""Each rule of docs/hangs.md, on jobs that are described rather than run."""

import gc

import pytest

from mpiscope.analysis.diagnosis import diagnose, title
from mpiscope.analysis.hangs.causes import find_hangs

from .jobs import ANY, FILE, Call, Job, collective, recv, send
from .verdicts import both_in, explained, waiting_for_rank_1


class TestDeadlock:
    def test_a_cycle_is_told_from_the_ranks_behind_it(self):
        job = Job(3)
        job[0].blocks_in(send(1, function="Ssend", line=4))
        job[1].blocks_in(collective(comm=job.comm([0, 1]), line=6), since_s=2)
        job[2].blocks_in(recv(0))
        finding = explained(job, "deadlock", (0, 1))
        assert finding.message == (
            "Ranks 0 and 1 have waited 3 s for each other: rank 0 is in Ssend (app.py, line 4), "
            "sending 8 B to rank 1; rank 1 is in Barrier (app.py, line 6), waiting for rank 0 "
            "to join in. Rank 2 is queued behind."
        )
        assert (finding.ranks, finding.time_ns) == ((0, 1, 2), 10**9)
        assert (finding.sites, title(finding)) == (((FILE, 4), (FILE, 6)), "Deadlock")

    @pytest.mark.parametrize(
        ("call", "says"),
        [
            (send, "use Sendrecv, or post Irecv first"),
            (lambda other: recv(ANY, ANY), "receiving from any rank"),
            (lambda other: recv(other, function="Probe"), "is in Probe"),
        ],
    )
    def test_two_ranks_in_the_same_call(self, call, says):
        assert says in explained(both_in(call), "deadlock", (0, 1)).message

    def test_a_rank_can_wait_for_itself(self):
        job = Job(1)
        job[0].blocks_in(recv(0))
        assert "for itself" in explained(job, "deadlock", (0,)).message

    def test_barriers_on_two_communicators(self):
        job = Job(2)
        for rank in job:
            rank.blocks_in(collective(comm=job.comm([0, 1])))
        explained(job, "deadlock", (0, 1))

    def test_one_message_serves_only_one_of_two_receives(self):
        job = Job(2)
        for rank in (0, 1):
            job[rank].did(send(1 - rank))
            job[rank].waits_for(*(job[rank].posted(recv(1 - rank)) for _ in range(2)))
        explained(job, "deadlock", (0, 1))

    def test_a_wildcard_on_an_intercommunicator_hears_only_the_other_group(self):
        job = Job(3)
        inter = job.comm([0, 2], remote=[1])
        job[0].blocks_in(recv(ANY, comm=inter))
        job[1].blocks_in(recv(0, comm=inter))
        explained(job, "deadlock", (0, 1))

    def test_a_killed_job_is_explained_as_it_hung(self):
        job = both_in(recv)
        job[0].died(at_s=5), job[1].died(at_s=9)
        assert "had waited 4 s" in explained(job, "deadlock", (0, 1), now_s=9, live=False).message


class TestMissingRank:
    @pytest.mark.parametrize(
        ("ends", "says"),
        [
            (lambda rank: rank.finalizes(), "it reached MPI_Finalize"),
            (lambda rank: rank.has(state="finished"), "it reached MPI_Finalize"),
            (lambda rank: rank.blocks_in(Call("Abort")), "it called Abort (app.py, line 1)"),
            (lambda rank: rank.raised("OSError: x", 7).finalizes(), "raised OSError (x) at line 7"),
            (lambda rank: rank.did(Call("Pcontrol")).died(at_s=2), "it died after Pcontrol"),
        ],
    )
    def test_how_the_rank_ended(self, ends, says):
        job = waiting_for_rank_1(collective("Allreduce"))
        ends(job[1])
        message = explained(job, "missing_rank", (1,)).message
        assert "Rank 1 never got there" in message
        assert says in message

    def test_a_death_is_reported_at_once(self):
        job = waiting_for_rank_1()
        job[1].died(at_s=1.2)
        finding = explained(job, "missing_rank", (1,), now_s=1.7)
        assert "never made the matching call" in finding.message

    @pytest.mark.parametrize(("now_s", "kind"), [(9.9, "deadlock"), (10.1, "missing_rank")])
    def test_once_stalled_a_rank_has_died_only_if_outlived_by_5_s(self, now_s, kind):
        job = both_in(recv)
        job[1].died(at_s=5)
        assert [each.kind for each in job.hangs(now_s)] == [kind]

    def test_one_rank_that_surely_waits_for_it_is_enough(self):
        job = Job(3)
        job[0].waits_for(job[0].posted(send(1)), job[0].posted(recv(2)), function="Sendrecv")
        job[1].finalizes()
        job[2].waits_for(job[2].posted(send(0)), job[2].posted(recv(1)), function="Sendrecv")
        assert explained(job, "missing_rank", (1,)).ranks == (0, 2)

    def test_a_broadcast_needs_only_its_root(self):
        job = Job(3)
        job[0].blocks_in(collective("Bcast", root=1))
        job[1].finalizes()
        explained(job, "missing_rank", (1,))


class TestCollectiveMismatch:
    def test_the_smaller_group_is_blamed_and_the_first_divergence_named(self):
        job = Job(3)
        for number, rank in enumerate(job):
            rank.did(collective(line=2), collective(line=3 if number == 2 else 4))
            rank.blocks_in(collective("Barrier" if number == 2 else "Allreduce", line=5))
        message = explained(job, "collective_mismatch", (2,)).message
        assert "disagree on its collective number 3" in message
        assert "Rank 2 is the odd one out. Their lines had already parted at number 2" in message

    def test_on_a_tie_of_roots_all_are_blamed(self):
        job = both_in(lambda other: collective("Bcast", root=other))
        assert "disagree on the root" in explained(job, "collective_mismatch", (0, 1)).message

    def test_a_collective_that_has_returned_on_others_still_counts(self):
        job = Job(3)
        for rank in job[:2]:
            rank.did(collective("Bcast", root=0))
        for rank in job:
            rank.blocks_in(collective("Allreduce"))
        assert explained(job, "collective_mismatch", (2,)).ranks == (0, 1, 2)


class TestUnmatchedMessage:
    def test_another_tag_from_a_rank_that_has_finished(self):
        job = waiting_for_rank_1(recv(1, tag=2, line=8))
        job[1].did(send(0, tag=1, line=3)).finalizes()
        assert explained(job, "unmatched_message", (0, 1)).message == (
            "Rank 0 has waited 4 s in Recv (app.py, line 8) for a message from rank 1 with tag 2. "
            "Rank 1 sent it one with tag 1, from Send (app.py, line 3), which no receive matches."
        )

    def test_another_communicator_within_a_cycle(self):
        job = waiting_for_rank_1()
        job[1].blocks_in(send(0, comm=job.comm([0, 1], name="halo")))
        assert "tag 0 on halo" in explained(job, "unmatched_message", (0, 1)).message

    def test_an_exception_says_more_than_the_message(self):
        job = waiting_for_rank_1(recv(1, tag=2))
        job[1].did(send(0, tag=1)).raised("KeyError", 9).finalizes()
        explained(job, "missing_rank", (1,))

    def test_a_message_that_was_received_is_not_blamed(self):
        job = Job(2)
        job[0].did(recv(1, tag=1)).blocks_in(recv(1, tag=2))
        job[1].did(send(0, tag=1)).finalizes()
        explained(job, "missing_rank", (1,))


class TestStraggler:
    def test_the_end_of_a_chain_is_blamed_with_its_stack(self):
        job = Job(3)
        job[0].blocks_in(recv(1))
        job[1].blocks_in(recv(2))
        job[2].sampled(at_s=4, line=30)
        finding = explained(job, "straggler", (2,), certain=False)
        assert (finding.ranks, finding.sites[0], title(finding)) == (
            (0, 1),
            (FILE, 30),
            "Straggler",
        )
        assert finding.message.endswith("Python stack of rank 2:\n  app.py, line 30, in work")

    def test_an_old_stack_is_not_shown(self):
        job = waiting_for_rank_1()
        job[1].sampled(at_s=2)
        message = explained(job, "straggler", (1,), certain=False).message
        assert "holds the GIL" in message
        assert "Python stack" not in message

    def test_a_rank_out_of_contact_is_not_blamed(self):
        job = both_in(recv)
        job[1].has(state="unreachable")
        assert job.hangs() == []


def test_the_most_specific_cause_comes_first():
    job = Job(5)
    job[0].blocks_in(recv(1))
    job[2].blocks_in(recv(2))
    job[3].blocks_in(recv(4))
    job[4].finalizes()
    assert [each.kind for each in job.hangs()] == ["missing_rank", "deadlock", "straggler"]


@pytest.mark.parametrize(("info", "from_s"), [({}, 4), ({"hang_after_s": 10}, 11)])
def test_nothing_is_a_hang_before_the_threshold(info, from_s):
    job = Job(6, **info)
    pair = job.comm([4, 5])
    job[0].blocks_in(recv(0))
    job[1].blocks_in(recv(2))
    job[2].finalizes()
    job[4].blocks_in(collective("Barrier", comm=pair))
    job[5].blocks_in(collective("Allreduce", comm=pair))
    # An older call makes the rules run, whatever the others have waited.
    job[3].blocks_in(Call("File_read"), since_s=0.1)
    assert job.hangs(from_s - 0.1) == []
    assert len(job.hangs(from_s)) == 3


def test_every_rank_of_a_cycle_must_have_waited():
    job = waiting_for_rank_1()
    job[1].blocks_in(recv(0), since_s=3)
    assert job.hangs(now_s=5.9) == []
    explained(job, "deadlock", (0, 1), now_s=6)


def test_a_diagnosis_leaves_the_garbage_collector_on(monkeypatch):
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("it was switched off"))
    with both_in(recv).snapshot() as snapshot:
        assert diagnose(snapshot).findings[0].kind == "deadlock"


def test_each_reader_keeps_its_own_result():
    with both_in(recv).snapshot() as stuck, waiting_for_rank_1().snapshot() as slow:
        assert stuck.version == slow.version
        first = find_hangs(stuck)
        assert find_hangs(slow)[0].finding.kind == "straggler"
        assert find_hangs(stuck) is first
