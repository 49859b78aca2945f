"""Diagnoses of real programs, several to a job, held against their known answers."""

import inspect
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from mpiscope.analysis.hangs.causes import HANGS
from mpiscope.recording.reader import Reader

PROGRAMS = Path(__file__).parents[1] / "programs" / "diagnosis"
RANKS_A_JOB = 14
PATIENCE_S = 1.0


def load(program):
    """A program's globals, with no MPI loaded here."""
    with mock.patch.object(sys, "path", [str(PROGRAMS), *sys.path]):
        found = runpy.run_path(PROGRAMS / program)
        return found | {"CASES": sys.modules.pop("stage").CASES}


HANGING, AWKWARD = load("hanging.py")["CASES"], load("awkward.py")["CASES"]
SCHEDULES = {str(seed): load("schedules.py")["schedule"](seed) for seed in range(12)}


def cast(sizes):
    """Share programs out among jobs. Each job maps a program's name to its ranks."""
    jobs, taken = [{}], 0
    for name, size in sizes.items():
        if taken + size > RANKS_A_JOB:
            jobs, taken = [*jobs, {}], 0
        jobs[-1][name] = range(taken, taken + size)
        taken += size
    return jobs


def start(mpi, program, job, **settings):
    run = mpi.start(PROGRAMS / program, sum(map(len, job.values())), job, **settings)
    run.collector.update_info({"hang_after_s": PATIENCE_S})
    recording, deadline = run.recording, time.monotonic() + 120
    while not recording.ranks()["made"].sum() and run.status is None:
        assert time.monotonic() < deadline, "no rank was seen"
        time.sleep(0.1)
    (run.path.parent / "curtain").touch()
    return run


def hangs_by_program(recording, job):
    findings = [finding for finding in recording.diagnose() if finding.kind in HANGS]
    return {
        name: [finding for finding in findings if finding.ranks[0] in ranks]
        for name, ranks in job.items()
    }


def verdicts(findings, ranks):
    return [(f.kind, [rank - ranks.start for rank in f.culprits], f.certain) for f in findings]


def diagnose_hanging(mpi, program, job, is_right):
    """The findings for each program, once all are right or in the end, and after the job's kill."""
    with start(mpi, program, job) as run:
        recording, deadline = run.recording, time.monotonic() + 60
        while True:
            live = hangs_by_program(recording, job)
            if all(is_right(name, live[name]) for name in job) or time.monotonic() > deadline:
                break
            assert run.status is None, run.stderr
            time.sleep(0.3)
    return live, hangs_by_program(run.recording, job)


@pytest.fixture(scope="module")
def hanging(mpi):
    jobs, found = cast({name: case["ranks"] for name, case in HANGING.items()}), {}

    def findings_of(name):
        job = next(job for job in jobs if name in job)

        def is_right(name, findings):
            case = HANGING[name]
            expected = [(case["kind"], case["culprits"], case["certain"])]
            return verdicts(findings, job[name]) == expected and is_complete(findings[0], case)

        if name not in found:
            live, killed = diagnose_hanging(mpi, "hanging.py", job, is_right)
            found.update({each: (job[each], live[each], killed[each]) for each in job})
        return found[name]

    return findings_of


def is_complete(finding, case):
    held = "held" not in case or len(finding.ranks) == len(case["held"])
    return held and case.get("says", "") in finding.message


@pytest.mark.parametrize("name", HANGING)
def test_a_hang_is_explained_while_it_lasts_and_after_the_kill(mpi, hanging, name):
    if mpi.vendor == "Intel MPI" and name in ("both_send_first", "barrier_among_allreduces"):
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


@pytest.mark.parametrize(
    "job", cast({seed: plan[0] for seed, plan in SCHEDULES.items()}), ids="-".join
)
def test_the_fault_planted_in_a_random_schedule_is_found(mpi, job):
    def expected(seed):
        _, _, kind, culprits = SCHEDULES[seed]
        return [(kind, culprits, kind != "straggler")] if kind else []

    def is_right(seed, findings):
        # While it starts, a program may have no finding, or wait for a rank that is only slow.
        assert expected(seed) or not any(finding.certain for finding in findings)
        return verdicts(findings, job[seed]) == expected(seed)

    for found in diagnose_hanging(mpi, "schedules.py", job, is_right):
        assert {seed: verdicts(found[seed], job[seed]) for seed in job} == {
            seed: expected(seed) for seed in job
        }


@pytest.mark.parametrize(
    "job", cast({name: case["ranks"] for name, case in AWKWARD.items()}), ids=lambda job: min(job)
)
def test_a_correct_program_is_never_said_to_hang(mpi, job):
    run = start(mpi, "awkward.py", job, env={"MPISCOPE_RING_RECORDS": "256"})
    recording, seen = run.recording, {name: [] for name in job}
    while run.status is None:
        for name, findings in hangs_by_program(recording, job).items():
            seen[name] += findings
        time.sleep(0.1)
    assert run.wait().status == 0, run.stderr
    for name, findings in seen.items():
        assert not [finding for finding in findings if finding.certain], name
        if not AWKWARD[name].get("suspect"):
            assert not [finding for finding in findings if finding.kind != "straggler"], name
    assert any(seen[name] for name in job if AWKWARD[name].get("slow")), "nothing was looked at"
    assert not any(hangs_by_program(recording, job).values())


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
import itertools, threading
from mpi4py import MPI
threading.Thread(target=threading.Event().wait, args=[3600], name="sleeper").start()
for _ in itertools.count():
    pass
"""


@pytest.mark.any_mpi
def test_a_thread_that_waits_for_the_agent_is_not_taken_for_asleep(mpi, wait_until):
    with mpi.start(mpi.script(BUSY_AND_ASLEEP), 1) as run:
        reader, looks = Reader(run.recording.path), {}

        def has_looked_thrice():
            samples = reader.snapshot().table("samples")
            asleep = dict(samples.filter(kind="python").select("name", "asleep").iter_rows())
            if asleep.get("sleeper"):
                looks[samples["time_ns"][0]] = asleep["MainThread"]
            return len(looks) >= 3

        wait_until(has_looked_thrice)
    assert not any(looks.values())
