"""The owner of the recording of `pytest --mpiscope`, which tells the ranks how their tests went."""

import contextlib
import os
import shutil
import signal
import socket
import sys
import time
from collections import defaultdict
from multiprocessing.connection import Connection, wait

import msgspec
import polars as pl

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope._log import say, survive
from mpiscope._wording import capitalized, listing, printable, ranks_text
from mpiscope.analysis.checks.failed_calls import failed_calls
from mpiscope.analysis.checks.requests import truncated_receives
from mpiscope.analysis.checks.rules import find_faults
from mpiscope.analysis.diagnosis import title
from mpiscope.analysis.finding import call_text
from mpiscope.analysis.hangs.causes import Hang, find_hangs
from mpiscope.analysis.hangs.stack_tree import with_stacks
from mpiscope.analysis.query import totals
from mpiscope.analysis.query.selection import Selection
from mpiscope.collect.client.preloading import private_directory
from mpiscope.protocol import test_runs
from mpiscope.protocol.test_runs import (
    SERVER_VARIABLE,
    CountTraffic,
    PhaseEnded,
    Totals,
    Traffic,
    Verdict,
)
from mpiscope.pytest_plugin.progress import TestProgress
from mpiscope.recording.reader import Reader
from mpiscope.recording.snapshot import Snapshot
from mpiscope.run.closing_lines import say_how_to_view
from mpiscope.run.owner import Owner

_LOOK_S = 0.5


class TestServer:
    def __init__(self, owner: Owner, connections: list[Connection]) -> None:
        self._owner, self._open = owner, connections
        self._progress = TestProgress(len(connections))
        self._by_rank: dict[int, Connection] = {}
        owner.collector.wait_until_ready()
        self._reader = Reader(owner.path)
        # Each rank's calls, as it last said and when the checks last ran.
        self._calls: dict[int, int] = {}
        self._checked_calls: dict[int, int] = {}
        # An error's message counts its occurrences, so one that repeats in a later test is new.
        self._known_errors: set[str] = set()
        # By test. pytest prints its failures last, and so not at all if we end the run.
        self._failures: dict[str, str] = {}
        self._has_ended_run = False

    def serve(self) -> None:
        """Returns when every rank has gone."""
        next_look_s = time.monotonic()
        while self._open:
            for connection in wait(self._open, _LOOK_S):
                assert isinstance(connection, Connection)
                self._receive(connection)
            if ready := self._progress.ready():
                self._answer(ready, Verdict(self._new_errors()))
            elif time.monotonic() > next_look_s and not self._has_ended_run:
                self._look_for_hangs(self._reader.snapshot())
                next_look_s = time.monotonic() + _LOOK_S

    def _receive(self, connection: Connection) -> None:
        try:
            question = test_runs.decode_question(connection.recv_bytes())
        except (EOFError, OSError):
            self._open.remove(connection)
            for rank in [rank for rank, each in self._by_rank.items() if each is connection]:
                self._progress.remove_rank(rank)
            return
        self._by_rank[question.rank] = connection
        match question:
            case PhaseEnded():
                self._progress.add(question)
                self._calls[question.rank] = question.calls
            case CountTraffic():
                self._send(question.rank, self._totals(question.rank))

    def _send(self, rank: int, answer: Verdict | Totals) -> None:
        with survive("answering a rank", OSError):
            self._by_rank[rank].send_bytes(msgspec.json.encode(answer))

    def _answer(self, waiting: list[PhaseEnded], verdict: Verdict) -> None:
        for each in waiting:
            del self._progress.waiting[each.rank]
            if failure := each.failure or "\n".join(verdict.errors):
                self._failures.setdefault(each.test, failure)
            self._send(each.rank, verdict)

    def _new_errors(self) -> list[str]:
        if self._calls == self._checked_calls:
            return []
        self._checked_calls = dict(self._calls)
        self._owner.collector.sync()
        snapshot = self._reader.snapshot()
        errors = [each for each in find_faults(snapshot) if each.certain]
        # A test may provoke MPI's error and catch it. One that it does not catch fails it anyway.
        raised = (*failed_calls(snapshot), *truncated_receives(snapshot)) if errors else ()
        caught = {(each.kind, each.time_ns) for each in raised}
        errors = [each for each in errors if (each.kind, each.time_ns) not in caught]
        texts = [f"{title(each)}. {each.message}" for each in errors]
        new = [printable(text) for text in texts if text not in self._known_errors]
        self._known_errors.update(texts)
        return new

    def _totals(self, rank: int) -> Totals:
        silent = self._owner.collector.sync()
        snapshot, selection = self._reader.snapshot(), Selection(ranks=[rank])
        profile, gaps = totals.profile(snapshot, selection)
        sends, send_gaps = totals.comm_matrix(snapshot, selection)
        traffic = Traffic(
            dict(profile.group_by("function").agg(pl.sum("calls")).rows()),
            int(profile.filter(family="collective")["calls"].sum()),
            int(sends["messages"].sum()),
            int(profile["sent_bytes"].sum()),
        )
        unanswered = ["The rank's last calls have not arrived."] * (rank in silent)
        return Totals(traffic, [*gaps, *send_gaps, *unanswered])

    def _look_for_hangs(self, snapshot: Snapshot) -> None:
        hangs = find_hangs(snapshot)
        if certain := [hang for hang in hangs if hang.finding.certain]:
            self._end_run(snapshot, certain)
            return
        blocked = {rank for hang in hangs for rank in hang.dependencies}
        if not self._progress.abandoned(blocked):
            return
        waiting = list(self._progress.waiting.values())
        failed = [each for each in waiting if each.failure is not None]
        if failed and _tests_of(snapshot, blocked) == [failed[0].test]:
            self._end_run(snapshot, hangs)
        else:
            # They may yet do what the others wait for, as they would unwatched.
            self._answer(waiting, Verdict())

    def _end_run(self, snapshot: Snapshot, hangs: list[Hang]) -> None:
        waiting = sorted(self._progress.waiting.values(), key=lambda each: each.rank)
        blocked = {rank for hang in hangs for rank in hang.dependencies}
        if failed := [each for each in waiting if each.failure is not None]:
            first = failed[0]
            ranks = ranks_text(each.rank for each in failed if each.test == first.test)
            lines = [f"{first.test} failed on {ranks}, so the run ends here.", ""]
            lines += [first.failure or "", "", *_wait_lines(hangs)]
        else:
            tests = listing(_tests_of(snapshot, blocked)) or "Code outside the tests"
            lines = [f"{tests} hangs, so the run ends here."]
            lines += [f"{title(hang.finding)}. {with_stacks(hang)}" for hang in hangs]
        for test, failure in self._failures.items():
            say(printable(f"Earlier, in {test}:\n{failure}\n"))
        say(printable("\n".join(lines)))
        self._has_ended_run = True
        self._owner.collector.update_info({"stopped": True})
        self._answer(waiting, Verdict(must_exit=True))
        if not waiting and _processes.owner_alive():
            # All ranks are inside MPI. The launcher ends them once the one that started us is gone.
            os.kill(os.getppid(), signal.SIGKILL)


def _tests_of(snapshot: Snapshot, ranks: set[int]) -> list[str]:
    """A test is the outermost region."""
    regions = snapshot.table("open_regions").filter(pl.col("rank").is_in(ranks)).sort("start_ns")
    return sorted(set(regions.unique("rank", keep="first")["name"]))


def _wait_lines(hangs: list[Hang]) -> list[str]:
    by_call: dict[str, set[int]] = defaultdict(set)
    for hang in hangs:
        for rank in hang.dependencies:
            for each in hang.evidence.ranks[rank].waits:
                by_call[call_text(each.function, each.site)].add(rank)
    return [
        f"{capitalized(ranks_text(ranks))} wait{'s' * (len(ranks) == 1)} in {call}."
        for call, ranks in by_call.items()
    ]


def _accept(path: str, owner: Owner) -> list[Connection]:
    """Fewer than all, if a rank has not come by the time that ours has gone."""
    connections: list[Connection] = []
    with socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as server:
        owner.admit({SERVER_VARIABLE: path})
        while len(connections) < (owner.launch.size or 1) and _processes.owner_alive():
            if wait([server], _LOOK_S):
                connections.append(Connection(server.accept()[0].detach()))
    return connections


def main() -> None:
    owner, private = Owner(_processes.read_settings()), private_directory()
    with contextlib.closing(owner):
        try:
            connections = _accept(str(private / "tests"), owner)
        finally:
            shutil.rmtree(private)
        TestServer(owner, connections).serve()
        owner.wait_for_ranks()
    say_how_to_view(owner.path)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        say(str(error))
        sys.exit(2)
