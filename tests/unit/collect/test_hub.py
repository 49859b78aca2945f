"""The hub, with relays that say what each test makes them say."""

import itertools

import pytest

from mpiscope import _log
from mpiscope.collect.hub.core import HubState
from mpiscope.collect.relay.batch_builder import pack
from mpiscope.protocol.batch import Batch, CommDefinition, PackedRows, SiteDefinition
from mpiscope.protocol.client_hub import Reply, Response, RunCommand, Stop, Sync, Update
from mpiscope.protocol.relay_hub import Ack, BatchHeader, Ping, RankClaim, WorldPart

_names = itertools.count()


class ScriptedRelay:
    """With a `rank`, it begins by claiming that and reporting it as computing."""

    def __init__(self, run, rank=None, prestarted=False):
        self._run, self._name, self._prestarted = run, f"node{next(_names)} 1", prestarted
        self._sent, self._rank, self.inbox = 0, rank, None
        if rank is None:
            self.ping()
        else:
            self.ping(RankClaim(f"segment {rank}", 0, rank))
            self.send(state="computing")

    def ping(self, *claims):
        ping = Ping(self._name, 0, self._sent, list(claims), self._prestarted)
        self.inbox = self._run.post(ping, route=self.inbox)
        before = len(self.inbox)
        self._run.wait()
        return self.inbox[before]

    def send(self, number=None, state=None, mark=None, age_s=0, **fields):
        """A `mark` becomes a row of `clocks`, which shows that the batch has counted."""
        self._sent = number or self._sent + 1
        batch = Batch(self._run.ticks() - age_s * 10**9, **fields)
        if state is not None:
            batch.latest = {
                "ranks": pack([[{"generation": 0, "rank": self._rank, "state": state}]])
            }
        if mark is not None:
            batch.appended = {"clocks": pack([[{"time_ns": mark}]])}
        self._run.post(BatchHeader(self._name, self._sent), batch, route=self.inbox)
        self._run.wait()

    def got(self, kind):
        return [message for message in self.inbox if isinstance(message, kind)]


def marks(run):
    run.wait(0.25)
    return run.column("clocks", "time_ns")


def states(run):
    return run.recording.table("ranks").sort("rank")["state"].to_list()


def test_batches_count_once_and_in_order(start):
    relay = ScriptedRelay(run := start())
    for number in (1, 1, 3, 2, 1, 3):
        relay.send(number, mark=number)
    assert marks(run) == [ack.number for ack in relay.got(Ack)] == [1, 2, 3]
    assert relay.ping().acked == 3


def test_the_first_process_to_claim_a_rank_has_it_in_each_generation(start):
    first, other = ScriptedRelay(run := start(), rank=0), ScriptedRelay(run)
    assert other.ping(RankClaim("another job's", 0, 0)).assignments[0].rank is None
    assert first.ping(RankClaim("segment 0", 0, 0)).assignments[0].rank == 0
    assert other.ping(RankClaim("after a restart", 1, 0)).assignments[0].rank == 0


def test_a_successor_gets_the_last_position_and_its_predecessor_no_longer_counts(start):
    first, second = ScriptedRelay(run := start()), ScriptedRelay(run)
    claim = RankClaim("segment", 0, 0)
    assert first.ping(claim).assignments[0].position is None
    first.send(mark=1, positions={"segment": b"after 1"})
    assert second.ping(claim).assignments[0].position == b"after 1"
    # The first relay's last batch comes late, and the second reads the same again.
    first.send(mark=2)
    second.send(mark=2)
    assert marks(run) == [1, 2]
    assert first.ping(claim).assignments[0].rank is None


def test_each_relay_is_a_node_with_its_own_clock_unless_it_takes_over(start):
    run = start(2)
    relays = [ScriptedRelay(run, rank=0), ScriptedRelay(run, rank=1), ScriptedRelay(run, rank=1)]
    for number in (0, 2):
        relays[number].send(mark=number)
    run.wait(0.25)
    assert run.column("ranks", "node") == run.column("clocks", "node") == [0, 1]


def test_a_spawned_process_waits_for_the_size_of_the_job_but_not_for_ever(start):
    relay = ScriptedRelay(run := start(size=None))
    claim = RankClaim("child", 0, 0, spawned=True, world=WorldPart("world", 1, 1))
    assert relay.ping(claim).assignments == []
    run.wait(2.5)
    assert [each.rank for each in relay.ping(claim).assignments] == [None]


def test_relays_share_the_numbers_of_equal_sites_and_communicators(start):
    run, (a, b) = start(), (SiteDefinition("app.py", line, None, None) for line in (1, 2))
    for rank, sites in enumerate([[a, b], [b, a]]):
        rows = [{"generation": 0, "rank": rank, "site": 1}]
        comm = CommDefinition(1, 0, key=7, members=[(0, 2, 1)])
        ScriptedRelay(run).send(sites=sites, comms=[comm], latest={"threads": pack([rows])})
    run.wait(0.25)
    assert run.column("sites", "line") == run.column("threads", "site") == [1, 2]
    assert run.column("communicators", "members") == [[0, 1]]


@pytest.mark.parametrize(
    "bad",
    [
        {"appended": {"sites": PackedRows()}},
        {"appended": {"totals_summary": PackedRows()}},
        {"appended": {"ranks": PackedRows()}},
        {"appended": {"records": PackedRows(lists={"seq": [0]})}},
        {"comms": [CommDefinition(2, 0, 7)]},
    ],
)
def test_bad_data_costs_only_its_node_and_is_reported(start, capsys, bad):
    faulty, sound = ScriptedRelay(run := start(2), rank=0), ScriptedRelay(run, rank=1)
    faulty.send(**bad)
    faulty.send(mark=1)
    sound.send(mark=2)
    assert (marks(run), states(run)) == ([2], ["unreachable", "computing"])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "is no longer recorded. Its relay sent bad data" in warning
    problem, _, hint = warning.removeprefix("mpiscope: ").partition(" The log ")
    assert problem in _log.path().read_text()
    assert hint.startswith(str(_log.path()))


def test_a_relays_warning_is_printed_once_and_without_control_characters(start, capsys):
    relay = ScriptedRelay(start())
    relay.send(warnings=["a\x1b[2Jb"] * 2)
    assert capsys.readouterr().err == "mpiscope: a [2Jb\n"


def test_many_batches_share_a_commit(start):
    relay = ScriptedRelay(run := start())
    before = run.recording.commits
    for number in range(10):
        relay.send(mark=number)
    assert (len(marks(run)), run.recording.commits - before) == (10, 1)


def test_ranks_are_unreachable_from_a_silence_until_a_fresh_batch(start):
    relay = ScriptedRelay(run := start(), rank=0)
    run.wait(4)
    assert states(run) == ["computing"]
    run.wait(2.5)
    assert states(run) == ["unreachable"]
    for age_s, state in ((6, "unreachable"), (0, "computing")):
        relay.send(age_s=age_s)
        run.wait(0.25)
        assert states(run) == [state]


def test_the_hubs_own_pause_is_not_taken_for_a_relays_silence(start):
    ScriptedRelay(run := start(), rank=0)
    run.now += 60
    run.wait(3)
    assert states(run) == ["computing"]


def test_a_sync_returns_when_each_relay_has_read_again_and_that_is_committed(start):
    relays = [ScriptedRelay(run := start(2), rank=0), ScriptedRelay(run, rank=1)]
    responses = run.request(Sync(5))
    run.wait()
    for number, relay in enumerate(relays):
        assert responses == []
        relay.send(mark=number, synced=[relay.got(Sync)[0].id])
    assert (responses, run.column("clocks", "time_ns")) == ([Response()], [0, 1])


def test_a_sync_names_silent_and_unseen_ranks_and_waits_for_the_unseen_only_once(start):
    relay = ScriptedRelay(run := start(2, networked=True), rank=0)
    responses = run.request(Sync(1))
    run.wait(0.875)
    assert responses == []
    run.wait(0.125)
    assert responses == [Response(silent=[0, 1], unseen=[1])]
    responses = run.request(Sync(1))
    run.wait()
    relay.send(synced=[relay.got(Sync)[1].id])
    assert responses == [Response(silent=[1], unseen=[1])]


def test_only_a_living_prestarted_relay_shows_that_unseen_ranks_have_done_nothing(start):
    relay = ScriptedRelay(run := start(2), prestarted=True)
    responses = run.request(Sync(1))
    run.wait()
    relay.send(synced=[relay.got(Sync)[0].id])
    assert responses == [Response(silent=[], unseen=[0, 1])]
    relay.inbox.is_connected = False
    for _ in range(2):
        responses = run.request(Sync(1))
        run.wait(1)
        assert responses == [Response(silent=[0, 1], unseen=[0, 1])]


def test_a_command_has_a_reply_from_each_rank_by_its_deadline(start):
    relay = ScriptedRelay(run := start(2), rank=0)
    run.request(Update(generation=3))
    responses = run.request(RunCommand("name", {}, None, 2))
    run.wait()
    (command,) = relay.got(RunCommand)
    assert command.generation == 3
    relay.send(replies=[(command.id, 0, Reply(7))])
    run.wait(1.875)
    assert responses == []
    run.wait(0.125)
    assert responses[0].replies == {0: Reply(7), 1: Reply(error="no answer came within 2 s")}


def test_an_open_request_goes_once_to_a_relay_that_calls_later(start):
    run = start()
    run.request(RunCommand("name", {}, [0], 2))
    relay = ScriptedRelay(run)
    relay.ping()
    assert len(relay.got(RunCommand)) == 1


@pytest.mark.parametrize("message", [Update({"forged": 1}), Stop(), RunCommand("x", {}, None, 1)])
def test_a_relay_cannot_make_a_clients_requests(start, capsys, message):
    relay = ScriptedRelay(run := start())
    responses = run.post(message)
    run.wait()
    assert (responses, relay.got(RunCommand), run.recording.info) == ([], [], {})
    assert run.hub.state is HubState.RECORDING
    assert "has ignored a message" in capsys.readouterr().err


def test_stopping_is_repeated_until_the_relays_last_batch(start):
    relay = ScriptedRelay(run := start(), rank=0)
    run.request(Stop(20))
    run.wait(1)
    assert (run.hub.state, len(relay.got(Stop))) == (HubState.STOPPING, 2)
    relay.send(state="finished", last=True)
    assert (run.recording.closed, states(run)) == (True, ["finished"])


@pytest.mark.parametrize(("killed", "waits_s"), [(False, 3), (True, 0)])
def test_stopping_waits_for_a_silent_relay_but_not_for_a_dead_one(start, killed, waits_s):
    ScriptedRelay(run := start(), rank=0).inbox.is_connected = not killed
    run.request(Stop(3))
    assert seconds_to_close(run) == waits_s
    assert states(run) == ["unreachable"]


@pytest.mark.parametrize(("await_prestarted", "waits_s"), [(True, 3), (False, 0)])
def test_stopping_waits_for_a_prestarted_relay_that_has_yet_to_call(
    start, await_prestarted, waits_s
):
    run = start()
    run.request(Stop(3, await_prestarted))
    assert seconds_to_close(run) == waits_s


def test_stopping_waits_briefly_for_the_ranks_of_a_node_that_has_yet_to_call(start):
    ScriptedRelay(run := start(2, networked=True), rank=0).send(state="finished", last=True)
    run.request(Stop(20))
    assert seconds_to_close(run) == 2
    assert states(run) == ["finished", "unreachable"]


def seconds_to_close(run):
    began = run.now
    run.wait()
    while not run.recording.closed and run.now < began + 30:
        run.wait(0.125)
    return run.now - began
