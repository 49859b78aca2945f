"""Diagnoses of real programs, several to a job, held against their known answers."""

import inspect
import itertools
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import polars as pl
import pytest

from mpiscope.analysis.hangs.causes import HANGS, find_hangs
from mpiscope.analysis.hangs.doubts import Doubt
from mpiscope.analysis.query.names import with_names
from mpiscope.recording.codes import Flag
from mpiscope.recording.reader import Reader

PROGRAMS = Path(__file__).parents[1] / "programs" / "diagnosis"
RANKS_A_JOB = 23
HANG_AFTER_NS = 500_000_000
# From this age on, a sample is not taken for a rank's present stack.
STALE_NS = 2_500_000_000
# MPISCOPE_FUZZ_ROUNDS makes for more jobs of random programs, and MPISCOPE_FUZZ_SEED varies them.
RANDOM_JOBS = max(int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "0")) // 100, 1)
SEED = int(os.environ.get("MPISCOPE_FUZZ_SEED", "1"))


def load(program):
    """A program's globals, with no MPI loaded here."""
    with mock.patch.object(sys, "path", [str(PROGRAMS), *sys.path]):
        found = runpy.run_path(PROGRAMS / program)
        return found | {"CASES": sys.modules.pop("stage").CASES}


HANGING, AWKWARD = load("hanging.py")["CASES"], load("awkward.py")["CASES"]
SCHEDULES = {str(seed): load("schedules.py")["schedule"](seed) for seed in range(6)}


def into_jobs(sizes):
    """Share programs out among jobs. Each job maps a program's name to its ranks."""
    jobs, taken = [{}], 0
    for name, size in sizes.items():
        if taken + size > RANKS_A_JOB:
            jobs, taken = [*jobs, {}], 0
        jobs[-1][name] = range(taken, taken + size)
        taken += size
    return jobs


def start(mpi, wait_until, program, job, **settings):
    """The run and a reader of it, once every rank's agent has reported and the programs began."""
    size = sum(map(len, job.values()))
    run = mpi.start(PROGRAMS / program, size, job, **settings)
    run.collector.update_info({"hang_after_s": HANG_AFTER_NS / 1e9})
    reader = Reader(run.recording.path)
    wait_until(lambda: reader.snapshot().table("samples")["rank"].n_unique() == size, 180)
    (run.path.parent / "begin").touch()
    return run, reader


def wait_for_snapshot(wait_until, run, reader, is_ready):
    """The first snapshot in which `is_ready(snapshot, facts_by_rank)`."""
    versions = set()

    def look():
        assert run.status is None, run.stderr
        snapshot = reader.snapshot()
        is_new = snapshot.version not in versions
        versions.add(snapshot.version)
        return is_new and is_ready(snapshot, facts_by_rank(snapshot)) and snapshot

    return wait_until(look, 120, "every rank to reach its last call")


def facts_by_rank(snapshot):
    """How far each rank has got, from the recording's own tables."""
    marks = with_names(snapshot, snapshot.summary("totals")).filter(function="MPI_Wtick")
    since = pl.coalesce("polling_since_ns", "start_ns")
    threads = with_names(snapshot, snapshot.table("threads"))
    parts = [
        marks.group_by("rank").agg(marked=pl.n_unique("thread"), marked_ns=pl.max("last_ns")),
        threads.group_by("rank").agg(
            pl.sum("progress"),
            calls=since.count(),
            since_ns=since.max(),
            polls=pl.sum("polls") > 0,
            finalizes=(pl.col("function") == "MPI_Finalize").any(),
            past_callbacks=(pl.col("flags") & int(Flag.PAST_CALLBACKS) > 0).any(),
        ),
        snapshot.table("activity")
        .join(threads.group_by("rank").agg(since_ns=since.max()), on="rank")
        .filter(pl.col("time_ns") >= pl.col("since_ns"))
        .group_by("rank")
        .agg(has_run=pl.n_unique("cpu_ns") >= 3),
        snapshot.table("stills").select("rank", read_at="progress", read_ns="time_ns"),
        snapshot.table("samples")
        .group_by("rank")
        .agg(
            sampled_ns=pl.max("time_ns"),
            parked=pl.col("parked").filter(kind="python").any(),
            not_parked=(~pl.col("parked")).filter(kind="python").sum(),
        ),
    ]
    facts = snapshot.table("ranks").select("rank", "seen_ns", "state", moved_ns="since_ns")
    for part in parts:
        facts = facts.join(part, on="rank", how="left")
    return {row["rank"]: row for row in facts.fill_null(0).to_dicts()}


def is_blocked(rank):
    """Whether it has been in one call for long enough, and its pending operations were read."""
    lasted = rank["calls"] and rank["seen_ns"] - rank["since_ns"] >= HANG_AFTER_NS
    read = rank["read_at"] == rank["progress"] and rank["read_ns"] >= rank["since_ns"]
    return lasted and read and (rank["has_run"] or rank["finalizes"])


def has_ended(rank):
    return (rank["past_callbacks"] and is_blocked(rank)) or rank["state"] == "finished"


def were_seen_twice(facts):
    """Whether each rank has been seen again since the pending operations of all were read."""
    staying = [rank for rank in facts.values() if rank["marked"] and not rank["polls"]]
    return all(one["read_ns"] < other["seen_ns"] for one in staying for other in staying)


def has_arrived(rank, number, case):
    """Whether a rank of a program that hangs is where it will stay, and has been seen there."""
    if rank["finalizes"]:
        return has_ended(rank)
    if number in case.get("gil", ()):
        seen = rank["seen_ns"] - rank["sampled_ns"] > STALE_NS
    else:
        since_ns = max(rank["marked_ns"], rank["since_ns"])
        fresh = rank["seen_ns"] - rank["sampled_ns"] < STALE_NS
        seen = fresh and rank["sampled_ns"] > since_ns and (rank["parked"] or "parked" not in case)
    if not seen or rank["marked"] < case.get("threads", 1):
        return False
    sleeps = case["kind"] == "straggler" and number in case["culprits"]
    return sleeps or (rank["calls"] == rank["marked"] and is_blocked(rank))


def by_program(findings, job):
    hangs = [finding for finding in findings if finding.kind in HANGS]
    return {name: [f for f in hangs if f.ranks[0] in ranks] for name, ranks in job.items()}


def hangs_in(snapshot, job):
    return by_program([hang.finding for hang in find_hangs(snapshot)], job)


def verdicts(findings, ranks):
    return [(f.kind, [rank - ranks.start for rank in f.culprits], f.certain) for f in findings]


def diagnose_hanging(mpi, wait_until, program, job, cases):
    """The findings for each program once it hangs, and after the job's kill."""

    def all_hang(snapshot, facts):
        arrived = all(
            has_arrived(facts[rank], number, cases[name]) or runs_to_its_end(mpi, name)
            for name, ranks in job.items()
            for number, rank in enumerate(ranks)
        )
        return arrived and were_seen_twice(facts)

    run, reader = start(mpi, wait_until, program, job)
    with run:
        live = hangs_in(wait_for_snapshot(wait_until, run, reader, all_hang), job)
    return live, by_program(run.recording.diagnose(), job)


def runs_to_its_end(mpi, name):
    return mpi.vendor == "Intel MPI" and name in ("both_send_first", "barrier_among_allreduces")


@pytest.fixture(scope="module")
def hanging(mpi, wait_until):
    # Those that hold the GIL take longest to be seen so, and share a job.
    names = sorted(HANGING, key=lambda name: "gil" not in HANGING[name])
    jobs, found = into_jobs({name: HANGING[name]["ranks"] for name in names}), {}

    def findings_of(name):
        if name not in found:
            job = next(job for job in jobs if name in job)
            live, killed = diagnose_hanging(mpi, wait_until, "hanging.py", job, HANGING)
            found.update({each: (job[each], live[each], killed[each]) for each in job})
        return found[name]

    return findings_of


@pytest.mark.parametrize("name", HANGING)
def test_a_hang_is_explained_while_it_lasts_and_after_the_kill(mpi, hanging, name):
    if runs_to_its_end(mpi, name):
        pytest.skip("on Intel MPI this program runs to its end")
    case = HANGING[name]
    ranks, live, killed = hanging(name)
    lines, first = inspect.getsourcelines(case["function"])
    [line] = [number for number, text in enumerate(lines, first) if text.endswith("# here\n")]
    for findings in (live, killed):
        expected = [(case["kind"], case["culprits"], case["certain"])]
        assert verdicts(findings, ranks) == expected, (findings is live, *map(str, findings))
        assert (str(PROGRAMS / "hanging.py"), line) in findings[0].sites
        assert case.get("says", "") in findings[0].message
        assert ("suspicion" in findings[0].message) == (
            not case["certain"] and case["kind"] != "straggler"
        )
        if "held" in case:
            assert [rank - ranks.start for rank in findings[0].ranks] == case["held"]


@pytest.mark.any_mpi
@pytest.mark.parametrize(
    "job", into_jobs({seed: plan[0] for seed, plan in SCHEDULES.items()}), ids="-".join
)
def test_the_fault_planted_in_a_random_schedule_is_found(mpi, wait_until, job):
    cases = {seed: {"kind": SCHEDULES[seed][2], "culprits": SCHEDULES[seed][3]} for seed in job}
    expected = {
        seed: [(case["kind"], case["culprits"], case["kind"] != "straggler")] * bool(case["kind"])
        for seed, case in cases.items()
    }
    for found in diagnose_hanging(mpi, wait_until, "schedules.py", job, cases):
        assert {seed: verdicts(found[seed], job[seed]) for seed in job} == expected


def random_programs(count):
    """Endings by seed, for about a job's ranks. Every second program hangs."""
    fixed_ending, endings = load("generated.py")["fixed_ending"], {}
    seeds = itertools.count(SEED * 10**7 + count * 10**4)
    while sum(run.program.size for run in endings.values()) <= RANKS_A_JOB - 4:
        if run := fixed_ending(seed := next(seeds), finishes=len(endings) % 2):
            endings[seed] = run
    return endings


def is_at_its_ending(rank, number, ending):
    steps = (thread.step for key, thread in ending.threads.items() if key[0] == number)
    if not (blocked := sum(step is not None and step.kind != "join" for step in steps)):
        return has_ended(rank)
    sampled = rank["sampled_ns"] > rank["since_ns"] and rank["not_parked"] <= blocked
    return sampled and rank["marked"] == rank["calls"] == blocked and is_blocked(rank)


@pytest.mark.parametrize("count", range(RANDOM_JOBS))
def test_random_programs_are_judged_as_the_model_judges_them(mpi, wait_until, count):
    endings = random_programs(count)
    [job] = into_jobs({seed: ending.program.size for seed, ending in endings.items()})
    run, reader = start(mpi, wait_until, "generated.py", job)
    accused = {}

    def note_hangs(snapshot):
        for seed, findings in hangs_in(snapshot, job).items():
            accused.update((seed, finding) for finding in findings if finding.certain)

    def all_stand_still(snapshot, facts):
        note_hangs(snapshot)
        since_ns = max(max(rank["moved_ns"] for rank in facts.values() if not rank["polls"]), begun)
        return max(rank["seen_ns"] for rank in facts.values()) - since_ns > 3 * HANG_AFTER_NS

    def all_have_arrived(snapshot, facts):
        note_hangs(snapshot)
        return were_seen_twice(facts) and all(
            is_at_its_ending(facts[rank], number, endings[seed])
            for seed, ranks in job.items()
            for number, rank in enumerate(ranks)
        )

    with run:
        begun = reader.snapshot().now_ns
        wait_for_snapshot(wait_until, run, reader, all_stand_still)
        (run.path.parent / "release").touch()
        found = hangs_in(wait_for_snapshot(wait_until, run, reader, all_have_arrived), job)
    # These programs have no other cause for a suspicion.
    fair = Doubt.UNDECIDED, Doubt.MATCHED, Doubt.PARTIAL_COLLECTIVE
    for seed, ending in endings.items():
        if ending.finished:
            assert (found[seed], accused.get(seed)) == ([], None), seed
        else:
            said = " ".join(finding.message for finding in found[seed])
            assert seed in accused or any(doubt in said for doubt in fair), (seed, said)
    assert accused


@pytest.mark.parametrize(
    "job", into_jobs({name: case["ranks"] for name, case in AWKWARD.items()}), ids=min
)
def test_a_correct_program_is_never_said_to_hang(mpi, wait_until, job):
    run, reader = start(mpi, wait_until, "awkward.py", job, env={"MPISCOPE_RING_RECORDS": "256"})
    seen = {name: [] for name in job}

    def note_hangs(snapshot):
        for name, findings in hangs_in(snapshot, job).items():
            seen[name] += findings

    def all_look_stuck(snapshot, facts):
        note_hangs(snapshot)
        return all(
            is_blocked(rank)
            or rank["state"] == "finished"
            or (rank["marked"] and rank["seen_ns"] - rank["marked_ns"] >= 2 * HANG_AFTER_NS)
            for rank in facts.values()
        )

    def is_over():
        note_hangs(reader.snapshot())
        return run.status is not None

    wait_for_snapshot(wait_until, run, reader, all_look_stuck)
    (run.path.parent / "release").touch()
    wait_until(is_over, 120)
    assert run.wait().status == 0, run.stderr
    for name, findings in seen.items():
        assert not [finding for finding in findings if finding.certain], name
        if not AWKWARD[name].get("suspect"):
            assert not [finding for finding in findings if finding.kind != "straggler"], name
    assert any(seen.values()), "nothing was looked at"
    assert find_hangs(reader.snapshot()) == []


DIES = """
import os, signal, time
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 1:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bytearray(1), MPI.BOR)
"""


def test_a_rank_that_died_is_missing(mpi):
    finding = mpi.watch(mpi.script(DIES)).recording.diagnose()[0]
    assert (finding.kind, finding.ranks, finding.culprits) == ("missing_rank", (0,), (1,))
    assert "Rank 1 never got there: it died after Barrier (program.py, line 4)" in finding.message


BUSY_AND_ASLEEP = """
import ctypes, itertools, threading
libc = ctypes.CDLL(None)
libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.sleep, ctypes.c_void_p(3600))
from mpi4py import MPI
threading.Thread(target=threading.Event().wait, args=[3600], name="sleeper").start()
for _ in itertools.count():
    pass
"""


@pytest.mark.any_mpi
def test_a_busy_thread_is_not_taken_for_asleep_nor_an_older_one_for_mpis(mpi, wait_until):
    with mpi.start(mpi.script(BUSY_AND_ASLEEP), 1) as run:
        reader, looks = Reader(run.recording.path), {}

        def has_looked_thrice():
            samples = reader.snapshot().table("samples")
            asleep = dict(samples.filter(kind="python").select("name", "asleep").iter_rows())
            if asleep.get("sleeper"):
                looks[samples["time_ns"][0]] = asleep["MainThread"]
            return len(looks) >= 3

        wait_until(has_looked_thrice)
        kinds = reader.snapshot().table("samples")["kind"].to_list()
    assert not any(looks.values())
    assert kinds.count("native") == 1


ONLY_FINALIZE = """
#include <mpi.h>
int MPI_Finalize(void) { return PMPI_Finalize(); }
"""
BOTH_SEND_FIRST = """
#include <mpi.h>
static char data[1 << 24];
int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Send(data, sizeof data, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""


@pytest.mark.any_mpi
def test_a_deadlock_is_certain_under_a_pmpi_library_that_wraps_other_calls(mpi, wait_until):
    library = mpi.compile(ONLY_FINALIZE, shared=True)
    with mpi.start(mpi.compile(BOTH_SEND_FIRST, flags=[library])) as run:
        run.collector.update_info({"hang_after_s": HANG_AFTER_NS / 1e9})

        def both_wait(_, facts):
            sending = [rank | {"marked": 1} for rank in facts.values() if rank["progress"]]
            blocked = len(sending) == 2 and all(map(is_blocked, sending))
            return blocked and were_seen_twice(dict(enumerate(sending)))

        snapshot = wait_for_snapshot(wait_until, run, Reader(run.recording.path), both_wait)
        [hang] = find_hangs(snapshot)
    assert snapshot.table("stacks").filter(kind="pmpi").height == 2
    assert (hang.finding.kind, hang.finding.certain) == ("deadlock", True), hang.finding


EMPTY_BLOCKS = """
from mpi4py import MPI
comm, data, rank = MPI.COMM_WORLD, lambda: bytearray(8), MPI.COMM_WORLD.rank
nothing = MPI.BYTE.Create_contiguous(0).Commit()
from_other, from_self = [8 * rank, 8 - 8 * rank], [8 - 8 * rank, 8 * rank]
typed = lambda counts, kind=MPI.BYTE: [data(), counts, [0, 0], [kind] * 2]
comm.Barrier()  # none
comm.Allreduce(data(), data(), MPI.BOR)  # none
comm.Iallreduce([data(), 0], [data(), 0], MPI.BOR).Wait()  # 0 1
comm.Bcast([data(), 1, nothing], root=0)  # 1
comm.Gatherv([data(), 8 - 8 * rank], [data(), [8, 0]], root=0)  # 0
comm.Scatterv([data(), [0, 8]], [data(), 8 * rank], root=0)  # none
comm.Reduce_scatter(data(), [data(), 8 * rank], [0, 8], MPI.BOR)  # 0
comm.Alltoallv([data(), from_other], [data(), from_other])  # none
comm.Alltoallv([data(), from_self], [data(), from_self])  # 0 1
comm.Alltoallw(typed(from_other), typed(from_other))  # none
comm.Alltoallw(typed(from_self), typed(from_self))  # 0 1
"""


def test_a_collective_says_on_which_ranks_it_may_not_wait(mpi):
    snapshot = Reader(mpi.record(mpi.script(EMPTY_BLOCKS)).path).snapshot()
    records = with_names(snapshot, snapshot.table("records")).filter(family="collective")
    flagged = records.filter(pl.col("flags") & int(Flag.EMPTY_BLOCK) > 0)
    assert sorted(flagged.select("line", "rank").rows()) == [
        (number, int(rank))
        for number, line in enumerate(EMPTY_BLOCKS.splitlines(), 1)
        for rank in line.partition("  # ")[2].removesuffix("none").split()
    ]
