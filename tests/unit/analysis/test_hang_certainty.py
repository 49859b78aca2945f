"""When a hang is certain, when it is only suspected, and when there is none."""

import pytest

from mpiscope.analysis.diagnosis import title
from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.recording.codes import Flag, Op

from .jobs import ANY, MAIN_TID, WORLD, Call, Job, collective, recv, send
from .verdicts import both_in, explained, verdicts, waiting_for_rank_1

PMPI = {"tool": "profiler", "kind": "pmpi", "enabled": True}


class TestSuspicions:
    @pytest.mark.parametrize(
        ("change", "says"),
        [
            (lambda rank: rank.has(late=True), "watched since after MPI began"),
            (
                lambda rank: rank.add("drops", stage="ring", name="requests", count=1, start_ns=0),
                "short of part",
            ),
            (lambda rank: rank.add("channels", comm=WORLD, unverified=True), "short of part"),
            (
                lambda rank: rank.add(
                    "stacks", position=1, tool="delay", kind="builtin", enabled=True
                ),
                "under a tool",
            ),
            (
                lambda rank: rank.add("stacks", position=1, functions=["MPI_Send"], **PMPI),
                "under a tool",
            ),
            (
                lambda rank: rank.add("stack_changes", time_ns=2 * 10**9, change="switched off"),
                "under a tool",
            ),
            (lambda rank: setattr(rank, "pending_read_s", 5), "yet to be seen waiting twice"),
            (lambda rank: setattr(rank, "cpu_ns", (1, 1, 1)), "yet to be seen running"),
            (lambda rank: setattr(rank, "cpu_ns", (1, 1, 2)), "yet to be seen running"),
        ],
    )
    def test_a_rank_of_the_cycle_may_move_after_all(self, change, says):
        job = both_in(send)
        change(job[1])
        finding = explained(job, "deadlock", (0, 1), certain=False)
        assert f"This is a suspicion: rank 1 is {says}" in finding.message
        assert title(finding) == "Suspected deadlock"

    @pytest.mark.parametrize(
        ("call", "table", "row"),
        [
            (
                send,
                "drops",
                {"stage": "ring", "name": "calls", "count": 1, "start_ns": 0, "end_ns": 0},
            ),
            (send, "stacks", {"tool": "sync_sends", "kind": "builtin", "enabled": True}),
            (send, "stacks", {"tool": "delay", "kind": "builtin", "enabled": False}),
            (recv, "stacks", {"tool": "delay", "kind": "builtin", "enabled": True}),
            (send, "stacks", PMPI | {"functions": ["MPI_Finalize"]}),
            (send, "stacks", PMPI | {"kind": "python", "functions": ["MPI_Recv"]}),
            (recv, "stacks", PMPI | {"functions": ["MPI_Recv"]}),
            (send, "stack_changes", {"time_ns": 1, "change": "removed"}),
            (send, "stack_changes", {"time_ns": 2 * 10**9, "change": "added at 1"}),
        ],
    )
    def test_lost_records_and_harmless_tools_leave_it_certain(self, call, table, row):
        job = both_in(call)
        job[1].add(table, position=1, **row)
        explained(job, "deadlock", (0, 1))

    @pytest.mark.parametrize(
        ("ends", "says"),
        [
            (lambda rank: rank.has(state="idle"), "idle"),
            (
                lambda rank: rank.has(state="finished").add(
                    "activity", time_ns=1, idle_ns=1, calls=0, mpi_ns=0
                ),
                "idle",
            ),
            (lambda rank: rank.blocks_in(Call("Session_finalize")), "ending one session"),
            (lambda rank: rank.finalizes().add("sessions", session=0), "holding a session open"),
            (lambda rank: rank.blocks_in(Call("Finalize")), "not past the callbacks"),
            (
                lambda rank: rank.finalizes().has(state="unreachable").never_stood_still(),
                "missing from the count",
            ),
        ],
    )
    def test_the_missing_rank_may_yet_come(self, ends, says):
        job = waiting_for_rank_1()
        ends(job[1])
        assert f"rank 1 is {says}" in explained(job, "missing_rank", (1,), certain=False).message

    @pytest.mark.parametrize(
        "stops", [lambda rank: rank.finalizes(), lambda rank: rank.has(state="idle")]
    )
    def test_a_rank_that_has_just_stopped_is_blamed_only_once_it_is_read(self, stops):
        job = Job(3)
        job[0].blocks_in(collective("Reduce", root=0))
        stops(job[1]).unread_calls = 1
        assert job.hangs() == []
        assert [each.kind for each in job.hangs(live=False)] == ["missing_rank"]
        job[1].unread_calls = 0
        assert [(each.kind, each.culprits) for each in job.hangs()] == [("missing_rank", (1,))]

    def test_nor_is_another_source_blamed_in_its_place(self):
        job = Job(3)
        job[0].waits_for(job[0].posted(recv(1)), job[0].posted(recv(2)), function="Waitany")
        job[1].finalizes()
        job[2].finalizes().unread_calls = 1
        assert job.hangs() == []
        job[2].unread_calls = 0
        assert [(each.kind, each.culprits) for each in job.hangs()] == [("missing_rank", (1, 2))]

    @pytest.mark.parametrize(
        "call",
        [Call("Win_fence", comm=WORLD), collective("Wait")._replace(flags=Flag.PERSISTENT)],
    )
    def test_partners_that_are_not_counted(self, call):
        job = Job(2)
        job[0].waits_for(job[0].posted(call)) if call.op else job[0].blocks_in(call)
        job[1].finalizes()
        assert "partners are inferred" in explained(job, "missing_rank", (1,), False).message

    def test_a_tool_that_may_change_the_call_that_posted_a_receive(self):
        job = waiting_for_rank_1()
        job[1].waits_for(job[1].posted(recv(0, function="Irecv")))
        job[1].add("stacks", position=1, functions=["MPI_Irecv"], **PMPI | {"kind": "python"})
        assert "under a tool" in explained(job, "deadlock", (0, 1), False).message

    @pytest.mark.parametrize("call", [recv(1), send(1, function="Ssend"), collective()])
    def test_a_member_that_has_lost_the_counts_of_a_communicator(self, call):
        job = waiting_for_rank_1(call)
        job[1].forgot(WORLD).finalizes()
        assert "a member has freed" in explained(job, "missing_rank", (1,), False).message

    def test_a_mismatch_that_another_member_has_yet_to_join(self):
        job = Job(3)
        job[0].blocks_in(collective("Barrier"))
        job[1].blocks_in(collective("Allreduce"))
        finding = explained(job, "collective_mismatch", (0, 1), False)
        assert "rank 2 is still running" in finding.message

    def test_a_send_that_may_wait_for_the_buffer_of_an_earlier_one(self):
        job = Job(3)
        job[0].did(send(2)).blocks_in(send(1))
        job[1].finalizes()
        assert "rank 2 is still running" in explained(job, "missing_rank", (1,), False).message

    @pytest.mark.parametrize("received", [False, True])
    def test_a_send_that_may_be_buffered_beside_one_that_may_be_slow(self, received):
        job = Job(3)
        job[0].waits_for(job[0].posted(send(1)), job[0].posted(send(2)))
        job[1].finalizes()
        job[2].did(recv(0)) if received else job[2].posted(recv(0))
        job[2].blocks_in(recv(0, tag=1))
        message = explained(job, "missing_rank", (1,), certain=received).message
        assert ("in a matched transfer" in message) != received

    @pytest.mark.parametrize("flags", [0, Flag.EMPTY_BLOCK])
    def test_an_exchange_among_two_that_may_not_need_the_third(self, flags):
        job = Job(3)
        for rank in job[:2]:
            rank.blocks_in(collective("Alltoallv")._replace(flags=flags))
        job[2].blocks_in(recv(0))
        [finding] = job.hangs()
        assert finding.certain != bool(flags) == ("may not need the absent" in finding.message)

    def test_a_matched_transfer_that_the_peer_left(self):
        job = waiting_for_rank_1()
        job[1].posted(send(0, function="Isend"))
        job[1].has(state="finished")
        message = explained(job, "missing_rank", (1,), certain=False).message
        assert "left the transfer unfinished" in message
        assert "in a matched transfer" in message

    def test_a_communicator_that_is_not_verified(self):
        job = Job(1)
        job[0].blocks_in(recv(0, comm=job.comm([0], verified=False)))
        assert "could not be identified" in explained(job, "deadlock", (0,), False).message

    def test_a_damaged_chunk(self):
        job = both_in(recv)
        job[0].add("drops", stage="ring", name="calls", count=1, start_ns=0, end_ns=0)
        with job.snapshot() as snapshot:
            [chunk] = snapshot.manifest.tables["drops"]
            (snapshot.path / chunk.file).write_bytes(b"")
            [hang] = find_hangs(snapshot)
        assert "short of part of its record" in hang.finding.message

    def test_a_mismatch_with_a_rank_that_runs_on(self):
        job = waiting_for_rank_1(collective("Allreduce"))
        job[1].did(collective("Bcast", root=1))
        assert "still running" in explained(job, "collective_mismatch", (0, 1), False).message

    def test_the_only_rank_outside_mpi_at_a_crash(self):
        job = waiting_for_rank_1(exit_status=139)
        job[0].died(at_s=1.1), job[1].died(at_s=1.1)
        finding = explained(job, "missing_rank", (1,), certain=False, now_s=2, live=False)
        assert "the only rank outside MPI at the crash" in finding.message


class TestThreads:
    @pytest.fixture
    def job(self):
        job = both_in(recv)
        job[1].has(thread_level="multiple")
        return job

    @pytest.mark.parametrize(
        ("other", "verdict"),
        [
            ({"parked": True}, ("deadlock", (0, 1), True)),
            ({"kind": "service"}, ("deadlock", (0, 1), True)),
            ({"asleep": True}, ("deadlock", (0, 1), False)),
            ({"kind": "native"}, ("deadlock", (0, 1), False)),
            ({}, ("straggler", (1,), False)),
        ],
    )
    def test_another_thread_counts_by_what_it_does(self, job, other, verdict):
        job[1].sampled(at_s=4).sampled(at_s=4, thread=1, **other)
        assert verdicts(job) == [verdict]

    def test_a_service_that_has_called_mpi_is_the_programs(self, job):
        job[1].blocks_in(Call("Pcontrol"), thread=1, start_ns=None)
        job[1].sampled(at_s=0.5, thread=1, kind="service")
        explained(job, "deadlock", (0, 1), certain=False)

    def test_a_session_may_allow_more_threads_than_the_first(self, job):
        job[1].has(thread_level="single").add("sessions", session=1, thread_level="multiple")
        job[1].sampled(at_s=4, thread=1, asleep=True)
        explained(job, "deadlock", (0, 1), certain=False)

    def test_below_thread_multiple_no_other_thread_can_call(self, job):
        job[1].has(thread_level="serialized").sampled(at_s=4, thread=1, asleep=True)
        explained(job, "deadlock", (0, 1))

    @pytest.mark.parametrize(
        ("kind", "new", "certain"), [("pool", 0, True), ("pool", 1, False), ("python", 0, False)]
    )
    def test_a_sample_from_before_the_call_must_show_no_thread_that_could(
        self, job, kind, new, certain
    ):
        job[1].sampled(at_s=0.5, thread=1, kind=kind)
        job[1].unseen_tids = [MAIN_TID + 1, MAIN_TID + 2][: 1 + new]
        message = explained(job, "deadlock", (0, 1), certain).message
        assert ("threads that mpiscope cannot see" in message) != certain

    @pytest.mark.parametrize("sampled_just_before", [False, True])
    def test_a_thread_that_has_called_mpi_and_is_outside_it_is_at_work(self, sampled_just_before):
        job = waiting_for_rank_1()
        job[1].blocks_in(recv(0), since_s=4, thread=1)
        if sampled_just_before:
            job[1].sampled(at_s=3.9)
        explained(job, "straggler", (1,), certain=False)


NAPS = {"every_s": 0.01, "cpu_share": 0.05}


class TestPolling:
    @pytest.mark.parametrize(
        ("how", "asleep", "waiting"),
        [
            pytest.param({}, False, True, id="spins"),
            pytest.param({"every_s": 4e-4, "inside_s": 3e-4}, False, True, id="yields inside MPI"),
            pytest.param(NAPS, True, True, id="naps"),
            pytest.param(NAPS | {"cpu_share": 0.005}, False, True, id="naps, and is seen waking"),
            pytest.param(NAPS, False, False, id="computes, and is short of a core"),
            pytest.param({"every_s": 0.01}, False, False, id="computes"),
            pytest.param({"every_s": 0.7, "cpu_share": 1e-4}, True, False, id="sleeps for long"),
            pytest.param({"until_s": 3}, False, False, id="has stopped polling"),
        ],
    )
    def test_a_rank_waits_only_if_it_does_nothing_between_polls(self, how, asleep, waiting):
        job = waiting_for_rank_1()
        job[1].polls(recv(0, function="Iprobe"), **how)
        job[1].sampled(at_s=4, asleep=asleep, line=2)
        verdict = ("deadlock", (0, 1), False) if waiting else ("straggler", (1,), False)
        assert verdicts(job) == [verdict]

    def test_a_rank_that_naps_may_be_seen_in_the_poll_itself(self):
        job = waiting_for_rank_1()
        job[1].polls(recv(0, function="Iprobe", line=7), **NAPS).sampled(at_s=4, line=7)
        assert verdicts(job) == [("deadlock", (0, 1), False)]

    def test_a_rank_that_works_and_is_short_of_a_core_may_be_seen_in_the_poll_too(self):
        job = waiting_for_rank_1()
        polls = job[1].polls(recv(0, function="Iprobe", line=7), every_s=0.1, cpu_share=0.05)
        polls.sampled(at_s=4, line=7)
        assert verdicts(job)[0][0] == "straggler"

    @pytest.mark.parametrize(("code", "naps"), [("time.sleep(0.002)", True), ("relax(u)", False)])
    def test_a_rank_that_naps_may_be_seen_as_it_wakes(self, code, naps):
        job = waiting_for_rank_1()
        job[1].polls(recv(0, function="Iprobe"), **NAPS).sampled(at_s=4, line=2, code=code)
        assert verdicts(job)[0][0] == ("deadlock" if naps else "straggler")

    def test_a_test_waits_for_the_request_that_it_polls(self):
        job = waiting_for_rank_1()
        job[1].polls(Call("Test"), job[1].posted(recv(0, function="Irecv")))
        assert "rank 1 is only polling" in explained(job, "deadlock", (0, 1), False).message


class TestCorrectPrograms:
    """Rank 2 is slow, however long, and every rank will finish."""

    def blames_only_rank_2(self, job):
        assert verdicts(job, now_s=3600) == [("straggler", (2,), False)]

    def test_a_wildcard_that_it_will_answer(self):
        job = Job(3)
        job[0].blocks_in(recv(ANY))
        job[1].blocks_in(recv(0))
        self.blames_only_rank_2(job)

    def test_waitany_whose_other_source_has_finished(self):
        job = Job(3)
        job[0].waits_for(job[0].posted(recv(1)), job[0].posted(recv(2)), function="Waitany")
        job[1].finalizes()
        self.blames_only_rank_2(job)

    def test_an_eager_send_in_a_waitall(self):
        job = Job(3)
        job[0].waits_for(job[0].posted(send(1, tag=1)), job[0].posted(recv(2)))
        job[1].blocks_in(recv(0, tag=2))
        self.blames_only_rank_2(job)

    def test_a_sender_that_has_lost_the_counts_of_a_communicator(self):
        job = Job(3)
        work = job.comm([0, 1, 2])
        job[0].waits_for(*(job[0].posted(recv(source, comm=work)) for source in (1, 2)))
        job[1].did(send(0, comm=work)).forgot(work).blocks_in(collective())
        self.blames_only_rank_2(job)

    @pytest.mark.parametrize("function", ["Alltoallv", "Alltoallw", "Allreduce"])
    def test_a_collective_in_which_a_member_has_no_data(self, function):
        job = Job(3)
        job[0].blocks_in(collective(function)._replace(flags=Flag.EMPTY_BLOCK))
        job[1].blocks_in(recv(0))
        self.blames_only_rank_2(job)

    @pytest.mark.parametrize("first", [recv(ANY), recv(1)._replace(flags=Flag.CANCELLING)])
    def test_an_earlier_receive_that_may_have_left_the_message(self, first):
        job = Job(3)
        job[0].posted(first)
        job[0].waits_for(job[0].posted(recv(1)), job[0].posted(recv(2, tag=1)))
        job[1].did(send(0)).finalizes()
        job[2].never_stood_still()
        self.blames_only_rank_2(job)

    def test_waitany_with_a_request_that_the_probe_does_not_know(self):
        job = Job(2)
        job[0].waits_for(job[0].posted(recv(1))).blocks_in(Call("Waitany", Op.OTHER))
        job[1].finalizes()
        assert job.hangs() == []

    def test_a_rank_that_was_stopped_just_after_mpi_returned(self):
        job = waiting_for_rank_1()
        job[1].blocks_in(recv(0), last_end_ns=10**9 + 1)
        explained(job, "straggler", (1,), certain=False)

    def test_a_rank_that_was_stopped_while_it_freed_a_request(self):
        job = waiting_for_rank_1()
        job[1].waits_for(job[1].posted(recv(0)), function="Request_free")
        explained(job, "straggler", (1,), certain=False)

    def test_a_reduction_that_another_rank_has_left(self):
        job = Job(3)
        job[0].did(collective("Reduce", root=1)).finalizes()
        job[1].blocks_in(collective("Reduce", root=1))
        self.blames_only_rank_2(job)

    def test_messages_received_in_another_order(self):
        job = Job(3)
        job[2].posted(send(0, tag=1))
        job[0].blocks_in(recv(2, tag=2))
        self.blames_only_rank_2(job)

    @pytest.mark.parametrize("calls", [(send(1), recv(0)), (collective(), collective())])
    def test_matched_calls_are_no_hang_however_long_they_take(self, calls):
        job = Job(2)
        for rank, call in zip(job, calls, strict=True):
            rank.blocks_in(call)
        assert job.hangs(now_s=3600) == []

    def test_pending_operations_read_before_the_call_began_prove_nothing(self):
        job = both_in(recv)
        job[1].pending_read_s = 0.5
        explained(job, "straggler", (1,), certain=False)
