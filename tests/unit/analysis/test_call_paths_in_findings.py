"""Findings name the method that the program wrote, and tell a helper's calls by their callers."""

import json
import re

import pytest

from mpiscope import Finding
from mpiscope.analysis.report import build_report

from .jobs import FILE, WORLD, Job, collective, recv, send

HELPER = 3


def duplicate(job, size):
    return job.comm(range(size), parent=WORLD, made_by="MPI_Comm_dup")


def the_finding(job, kind, culprits, certain=True):
    [finding] = job.hangs()
    assert (finding.kind, finding.culprits, finding.certain) == (kind, culprits, certain), finding
    named = {(FILE, int(line)) for line in re.findall(r"line (\d+)", finding.message)}
    assert named <= set(finding.sites)
    assert finding.severity == ("error" if certain else "warning")
    return finding


def allreduce_under_an_if():
    job = Job(3)
    hidden = duplicate(job, 3)
    job[0].blocks_in(recv(1, comm=hidden, line=HELPER).by("allreduce", 20, 11))
    for rank in (1, 2):
        job[rank].blocks_in(collective(line=12).by("Barrier", 20))
    return job


def test_a_lowercase_reduction_under_an_if_is_a_mismatch_at_that_line():
    finding = the_finding(allreduce_under_an_if(), "collective_mismatch", (0,))
    assert finding.message.endswith(
        "The ranks of MPI_COMM_WORLD disagree on its next collective: ranks 1 and 2 called Barrier "
        "(app.py, line 12) but rank 0 called allreduce (app.py, line 3). Rank 0 is the odd one "
        "out. Their paths part further out: rank 0 came from app.py, line 11 but ranks 1 and 2 "
        "came from app.py, line 12."
    )
    assert (finding.sites[0], finding.ranks) == ((FILE, 11), (0, 1, 2))
    assert {tuple(frame.line for frame in path) for path in finding.paths} == {
        (20, 11, 3),
        (20, 12),
    }


def test_it_is_only_suspected_without_a_proof():
    job = allreduce_under_an_if()
    job[1].has(late=True)
    the_finding(job, "collective_mismatch", (0,), certain=False)


def test_the_json_report_has_severity_and_paths():
    with allreduce_under_an_if().snapshot() as snapshot:
        [finding] = json.loads(json.dumps(build_report(snapshot)))["findings"]
    assert finding["severity"] == "error"
    assert [{"function": "work", "file": FILE, "line": line} for line in (20, 12)] in finding[
        "paths"
    ]


def test_a_finding_can_be_made_without_them():
    finding = Finding("deadlock", False, (0,), (0,), (), 0, "It waits.")
    assert (finding.severity, finding.paths) == ("warning", ())


def test_a_rank_that_has_done_its_part_of_a_reduce_is_not_blamed():
    job = Job(3)
    hidden = duplicate(job, 3)
    job[0].did(recv(1, comm=hidden, line=HELPER).by("reduce"))
    job[0].blocks_in(recv(2, comm=hidden, line=HELPER).by("reduce"))
    job[1].did(send(0, comm=hidden, line=HELPER).by("reduce"))
    for rank in (1, 2):
        job[rank].blocks_in(collective(line=12).by("Barrier"))
    assert "ranks 0 and 1 called reduce" in the_finding(job, "collective_mismatch", (2,)).message


@pytest.mark.parametrize("other", ["a receive", "another communicator"])
def test_a_reduction_in_a_cycle_with_something_else_is_a_deadlock(other):
    job = Job(2)
    job[0].blocks_in(recv(1, comm=duplicate(job, 2), line=HELPER).by("allreduce"))
    call = recv(0) if other == "a receive" else collective(comm=duplicate(job, 2))
    job[1].blocks_in(call)
    assert "rank 0 is in allreduce (app.py, line 3)" in the_finding(job, "deadlock", (0, 1)).message


def test_an_extra_call_of_a_helper_is_found_although_the_ranks_hang_later():
    job = Job(3)
    for number, rank in enumerate(job):
        # The branches of this `if` are in step.
        rank.did(collective("Bcast", root=0, line=8 if number == 0 else 9).by("bcast"))
        first, *more = (11, 12) if number == 2 else (12,)
        rank.did(collective("Allreduce", line=HELPER).by("Allreduce", first))
        if more:
            rank.blocks_in(collective("Allreduce", line=HELPER).by("Allreduce", *more))
        else:
            rank.blocks_in(collective(line=13).by("Barrier"))
    finding = the_finding(job, "collective_mismatch", (2,))
    assert finding.message.endswith(
        "parted at number 2: ranks 0 and 1 in Allreduce (app.py, line 3, called from app.py, line "
        "12) and rank 2 in Allreduce (app.py, line 3, called from app.py, line 11)."
    )
    assert finding.sites[0] == (FILE, 11)


def test_waiting_in_a_helper_is_told_by_the_innermost_caller_that_differs():
    job = Job(2)
    job[0].did(send(1, line=HELPER).by("send", 20, 11, 6))
    job[0].blocks_in(recv(1, line=HELPER).by("recv", 21, 12, 6))
    job[1].did(recv(0, line=7).by("recv", 22)).died(at_s=2)
    assert the_finding(job, "missing_rank", (1,)).message == (
        "Rank 0 has waited 4 s in recv (app.py, line 3, called from app.py, line 12). Rank 1 never "
        "made the matching call: it died after recv (app.py, line 7)."
    )


def test_the_sites_of_a_straggler_include_its_last_call():
    job = Job(2)
    job[0].blocks_in(recv(1, tag=1, line=4))
    job[1].did(send(0, line=9))
    assert "line 9" in the_finding(job, "straggler", (1,), certain=False).message
