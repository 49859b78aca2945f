"""The rules for hangs, held against a model that knows which random programs can finish.

MPISCOPE_FUZZ_ROUNDS is a tenth of the number of programs, and MPISCOPE_FUZZ_SEED varies them.
"""

import os
from collections import Counter
from pathlib import Path

import pytest

from mpiscope.analysis.hangs.doubts import Doubt
from mpiscope.recording.codes import Flag

from ...programs.diagnosis.generator import generate
from ...programs.diagnosis.model import Run, senders_to
from .jobs import Call, Job, collective, recv, send

PROGRAMS = 10 * int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "100"))
SEED = int(os.environ.get("MPISCOPE_FUZZ_SEED", "1"))
# They share a recording, since each costs more than its analysis.
PROGRAMS_A_JOB = 500


def call_of(each, first, comms):
    """An operation as the probe has it, in a job where the program's ranks begin at `first`."""
    step, comm = each.step, comms[each.step.comm]
    peer = None if each.peer is None else first + each.peer
    function = {"Send_init": "Start", "Recv_init": "Start", "Cancel": "Irecv"}.get(
        step.function, step.function
    )
    flags = Flag.PERSISTENT * (function == "Start") | Flag.CANCELLING * (step.function == "Cancel")
    if each.kind == "send":
        call = send(peer, step.tag, comm, function)
    elif each.kind == "collective":
        call = collective(function, peer, comm)
    elif each.returned:
        call = recv(first + each.match.rank, each.match.step.tag, comm, function)
    else:
        call = recv(peer, step.tag, comm, function)
    return call._replace(flags=call.flags | flags)


def describe(job, first, run):
    """Tells the job what a relay would see of a run, which is nothing that is only in the model."""
    comms = [job.comm([first + rank for rank in members]) for members in run.program.comms]
    for number in range(run.program.size):
        rank = job[first + number].has(thread_level="multiple")
        threads = {key[1]: thread for key, thread in run.threads.items() if key[0] == number}
        asleep = all(each.step and each.step.kind == "sleep" for each in threads.values())
        if asleep and first % 3 == 0:
            # It is never read, because it keeps calling MPI on its own.
            rank.never_stood_still()
            continue
        requests = {}
        for each in run.operations[number]:
            if each.returned and (each.cancelled or each.kind == "probe"):
                continue
            call = call_of(each, first, comms)
            if each.kind == "collective" and has_empty_block(each, run):
                call = call._replace(flags=Flag.EMPTY_BLOCK)
            if each.returned:
                rank.did(call)
            elif each.step.blocks and each.step.kind != "exchange":
                rank.blocks_in(call, thread=each.thread)
            else:
                requests[each] = rank.posted(call)
        for index, thread in threads.items():
            describe_thread(rank, index, thread, [requests.get(each) for each in thread.call or ()])
        rank.forgot(*(comms[comm] for comm in run.forgotten[number]))


def has_empty_block(each, run):
    others = set(run.program.comms[each.step.comm]) - {each.rank}
    full = each.step._replace(among=(each.rank, *others))
    return senders_to(each.rank, each.step) & others != senders_to(each.rank, full) & others


def describe_thread(rank, index, thread, requests):
    if (step := thread.step) is None:
        if index == 0:
            rank.finalizes()
        return
    if step.function == "Testall":
        rank.polls(Call("Testall"), *requests)
    elif step.kind in ("wait", "exchange"):
        rank.waits_for(*requests, function=step.function, thread=index)
    elif step.kind == "sleep" and "finalize" in (
        each.kind for each in thread.steps[: thread.place]
    ):
        rank.blocks_in(Call("Finalize"))
    rank.sampled(at_s=4, thread=index, asleep=step.kind == "sleep", parked=step.kind == "join")


def findings_of(runs):
    """For each run the findings about it, and the number that its first rank has in them."""
    job, found, owner, first = Job(sum(run.program.size for run in runs)), {}, {}, 0
    for run in runs:
        describe(job, first, run)
        found[run] = [], first
        owner |= dict.fromkeys(range(first, first + run.program.size), run)
        first += run.program.size
    for finding in job.hangs():
        found[owner[finding.ranks[0]]][0].append(finding)
    return found


def fair_doubts(run):
    """The reasons of the manual that do apply to a run that hangs."""
    calls = [(thread.step, thread.call) for thread in run.threads.values() if thread.call]
    waited = [each for _, call in calls for each in call]
    pending = [each for own in run.operations.values() for each in own if not each.returned]
    receives = [each for each in pending if each.kind == "receive"]
    others_in = (run.entered[each.step.comm, each.ordinal].keys() - {each.rank} for each in waited)
    applies = {
        Doubt.POLLING: any(step.function == "Testall" for step, _ in calls),
        Doubt.FREED: any(run.forgotten.values()),
        Doubt.UNDECIDED: any(
            None in (each.peer, each.step.tag) or each.step.function == "Cancel"
            for each in receives
        ),
        Doubt.MATCHED: any(map(run.is_complete, waited)),
        Doubt.PARTIAL_COLLECTIVE: any(others_in),
    }
    return [doubt for doubt, holds in applies.items() if holds]


@pytest.mark.parametrize("start", range(0, PROGRAMS, PROGRAMS_A_JOB))
def test_a_certain_finding_is_true_and_every_hang_is_found(start):
    seeds = range(SEED * 10**7 + start, SEED * 10**7 + start + PROGRAMS_A_JOB)
    runs = {Run(generate(seed), seed).settle(): seed for seed in seeds}
    early = findings_of(runs)
    seen = Counter()
    for run, (findings, first) in early.items():
        before = [run.places(rank) for rank in range(run.program.size)]
        run.release()
        stayed = {first + rank for rank, places in enumerate(before) if run.places(rank) == places}
        for finding in filter(lambda each: each.certain, findings):
            assert not run.finished, (runs[run], finding)
            assert stayed.issuperset(finding.culprits), (runs[run], finding)
            assert not stayed.isdisjoint(finding.ranks), (runs[run], finding)
            seen["certain before the release"] += 1
        seen["looked stuck, and finished"] += run.finished and bool(findings)

    for run, (findings, _) in findings_of([run for run in runs if not run.finished]).items():
        assert findings, runs[run]
        certain = any(finding.certain for finding in findings)
        fair = any(doubt in each.message for each in findings for doubt in fair_doubts(run))
        assert certain or fair, (runs[run], findings)
        seen["certain" if certain else "suspected"] += 1
    assert seen["certain before the release"], seen
    assert seen["looked stuck, and finished"], seen
    assert seen["certain"] > seen["suspected"], seen


@pytest.mark.parametrize("doubt", Doubt, ids=lambda doubt: doubt.name)
def test_the_manual_lists_each_reason_for_a_suspicion(doubt):
    manual = (Path(__file__).parents[3] / "docs" / "hangs.md").read_text()
    assert f"| {doubt.partition(',')[0]} |" in manual.replace("`", "")
