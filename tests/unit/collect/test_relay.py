"""A relay, between made-up ranks and a real hub."""

import json

import pytest

from mpiscope.collect.relay.core import RelayState
from mpiscope.collect.relay.uplink import UplinkState
from mpiscope.protocol.client_hub import ExpectEnd, Reply, Response, RunCommand, Stop, Sync
from mpiscope.protocol.relay_hub import WINDOW
from mpiscope.recording import directory


@pytest.fixture
def run(start):
    return start()


@pytest.fixture
def node(run):
    return run.node()


@pytest.fixture
def rank(run, node):
    """One that the relay has begun to read."""
    rank = run.rank(node)
    run.wait(0.5)
    return rank


def sync(run):
    responses = run.request(Sync(5))
    run.wait()
    assert responses == [Response()]


def drops(run):
    return run.recording.table("drops").select("stage", "name", "count").rows()


def test_calls_reach_the_recording_within_a_round(run, rank):
    rank.call(3)
    run.wait(0.5)
    assert run.column("records", "seq") == [0, 1, 2]
    assert (run.column("totals", "calls"), run.column("sites", "line")) == ([3], [3])


def test_rounds_slow_down_in_long_work_unless_a_page_waits_for_them(start, tmp_path):
    run = start(path=tmp_path)
    rank = run.rank(run.node())

    def rounds_in_four_seconds(viewed=False):
        before = len(run.column("totals", "calls"))
        for _ in range(20):
            rank.call()
            if viewed:
                directory.note_viewer(tmp_path)
            run.wait(0.2)
        return len(run.column("totals", "calls")) - before

    assert rounds_in_four_seconds() >= 9
    run.wait(8)
    assert rounds_in_four_seconds() <= 5
    rounds_in_four_seconds(viewed=True)
    assert rounds_in_four_seconds(viewed=True) >= 9
    run.wait(8)
    assert rounds_in_four_seconds() <= 5


def test_a_rank_that_dies_during_a_round_does_not_seem_to_have_died_before(run, rank, monkeypatch):
    deaths_ns = []

    def die_slowly(pid):
        run.now += 0.01
        deaths_ns.append(run.ticks())
        raise ProcessLookupError

    monkeypatch.setattr("mpiscope._processes.cpu_ns", die_slowly)
    sync(run)
    assert run.column("endings", "time_ns")[0] >= deaths_ns[0]


def test_a_process_of_another_job_is_counted_and_not_read(run, node, rank):
    stranger = run.rank(node)
    stranger.call()
    run.wait(0.5)
    assert (run.column("records", "seq"), drops(run)) == ([], [("ring", "processes", 1)])
    assert not stranger.may_start_a_relay()


def test_what_a_ring_overwrites_is_counted_and_totals_stay_exact(run, rank):
    rank.call(40)
    sync(run)
    kept = run.column("records", "seq")
    assert kept == list(range(kept[0], 40))
    assert (drops(run), run.column("totals", "calls")) == ([("ring", "calls", kept[0])], [40])


def test_batches_that_a_cut_link_loses_come_again_once_and_in_order(run, node, rank):
    node.link.cut = True
    for _ in range(5):
        rank.call(10)
        rank.wake_relay()
        run.wait(1)
    assert run.column("records", "seq") == []
    node.link.cut = False
    run.wait(2.5)
    assert (run.column("records", "seq"), drops(run)) == (list(range(50)), [])


def test_with_its_window_full_the_relay_reads_nothing_and_blames_the_transport(run, node, rank):
    run.hub_is_stopped = True
    for _ in range(WINDOW + 10):
        rank.call(10)
        rank.wake_relay()
        run.wait(0.125)
    assert node.uplink.sent - node.uplink.acked == WINDOW
    run.hub_is_stopped = False
    run.wait(0.5)
    ((stage, _, lost),) = drops(run)
    assert (stage, lost + len(run.column("records", "seq"))) == ("transport", 10 * (WINDOW + 10))


def test_a_successor_carries_on_from_what_the_hub_has_and_not_what_was_read(run, node, rank):
    rank.note("agent")
    rank.call(3)
    sync(run)
    node.link.cut = True
    rank.call(4)
    rank.note("regions", open=[], ended=["step", 0, 1, 2, 0, 0])
    run.wait(0.5)
    node.killed = True
    rank.call(5)
    rank.join(run.node(prestarted=False))
    run.wait(0.5)
    assert run.column("records", "seq") == list(range(12))
    assert set(run.column("records", "site")) == {1}
    assert run.column("totals", "calls") == [3, 9]
    assert run.recording.table("ranks").select("state", "agent").rows() == [("computing", True)]
    assert drops(run) == [("transport", "notes", 1)]


def test_a_spoiled_note_costs_only_its_rank(start, capsys):
    node = (run := start(2)).node()
    spoiled, sound = run.rank(node, 0), run.rank(node, 1)
    spoiled.note("context", context="one", names=[])
    sound.call()
    run.wait(0.5)
    assert run.column("ranks", "state") == ["unreachable", "computing"]
    assert run.column("records", "rank") == [1]
    assert "is no longer recorded: ValidationError" in capsys.readouterr().err


def test_a_command_goes_to_the_agent_and_its_reply_comes_back_at_once(run, rank):
    rank.note("agent")
    responses = run.request(RunCommand("name", {"a": 1}, None, 5))
    run.wait()
    command = json.loads(rank.received())
    assert (command["name"], command["args"]) == ("name", {"a": 1})
    rank.note("reply", id=command["id"], value=float("inf"), error=None)
    rank.wake_relay()
    run.wait()
    assert responses[0].replies == {0: Reply(float("inf"))}


@pytest.mark.parametrize("why", ["runs no Python agent", "has ended"])
def test_the_relay_replies_for_a_rank_that_cannot(run, rank, why):
    if why == "has ended":
        rank.end()
    responses = run.request(RunCommand("name", {}, [0], 5))
    run.wait()
    assert responses[0].replies == {0: Reply(error=f"the rank {why}")}


def test_a_command_that_was_held_up_past_its_deadline_is_not_carried_out(run, node, rank):
    rank.note("agent")
    node.killed = True
    run.request(RunCommand("name", {}, None, 1))
    run.wait(1.5)
    node.killed = False
    sync(run)
    assert rank.received() is None


@pytest.mark.parametrize(("expected", "state"), [(True, "finished"), (False, "dead")])
def test_an_idle_engine_that_goes_has_died_unless_that_was_expected(
    run, rank, monkeypatch, expected, state
):
    rank.note("state", state="idle", ticks=run.ticks())
    if expected:
        run.request(ExpectEnd())
    sync(run)
    monkeypatch.setattr("mpiscope.collect.relay.listener.RankProcess.is_alive", lambda _: False)
    sync(run)
    assert run.column("ranks", "state") == [state]


def test_an_engines_cell_is_not_spread_over_the_idle_time_before_it(run, rank):
    rank.note("state", state="idle", ticks=run.ticks())
    sync(run)
    before = len(run.column("activity", "time_ns"))
    run.wait(0.25)
    sync(run)
    assert len(run.column("activity", "time_ns")) == before
    last_idle_ns = run.ticks()
    rank.note("state", state="busy", ticks=run.ticks())
    run.now += 0.125
    sync(run)
    left_out, busy = run.column("activity", "time_ns")[before:]
    assert last_idle_ns - 10**6 < left_out < last_idle_ns < busy


def test_stopping_reads_once_more_and_forbids_a_successor(run, node, rank):
    rank.call(2)
    assert rank.may_start_a_relay()
    run.request(Stop(20))
    run.wait()
    assert (run.recording.closed, run.column("records", "seq")) == (True, [0, 1])
    assert (node.relay.state, rank.may_start_a_relay()) == (RelayState.ENDED, False)


@pytest.mark.parametrize(
    ("prestarted", "state"), [(True, RelayState.RUNNING), (False, RelayState.ENDED)]
)
def test_only_a_relay_that_a_rank_started_ends_with_its_ranks(run, prestarted, state):
    rank = run.rank(node := run.node(prestarted))
    run.wait(0.5)
    rank.end()
    run.wait(0.5)
    assert (node.relay.state, run.column("ranks", "state")) == (state, ["finished"])


def test_an_exiting_rank_is_held_until_the_hub_has_its_calls(run, rank):
    rank.call()
    run.hub_is_stopped = True
    rank.socket.send(b"x")
    run.wait(1)
    assert rank.received() is None
    run.hub_is_stopped = False
    run.wait(0.25)
    assert (rank.received(), run.column("records", "seq")) == (b"", [0])


def test_an_exiting_rank_is_held_though_the_link_has_long_been_silent(run):
    rank = run.rank(node := run.node(prestarted=False))
    run.wait(0.5)
    node.link.cut = True
    run.wait(6)
    rank.call()
    rank.socket.send(b"x")
    run.wait(3)
    assert rank.received() is None
    node.link.cut = False
    run.wait(2.5)
    assert (rank.received(), run.column("records", "seq")) == (b"", [0])


def test_without_a_hub_ranks_may_exit_after_a_while_and_the_relay_gives_up_later(run):
    node = run.node(prestarted=False)
    node.link.cut = True
    rank = run.rank(node)
    run.wait()
    rank.socket.send(b"x")
    run.wait(8)
    assert (node.uplink.state(run.now), rank.received()) == (UplinkState.CONNECTING, None)
    run.wait(0.125)
    assert (node.uplink.state(run.now), rank.received()) == (UplinkState.UNREACHABLE, b"")
    rank.end()
    for seconds, state in ((50, RelayState.RUNNING), (2, RelayState.ENDED)):
        run.now += seconds
        run.wait()
        assert node.relay.state is state


@pytest.mark.parametrize(
    ("prestarted", "state"), [(True, RelayState.RUNNING), (False, RelayState.ENDED)]
)
def test_only_the_prestarted_relay_outlives_a_dead_hub(run, prestarted, state):
    rank = run.rank(node := run.node(prestarted))
    run.wait(0.5)
    node.link.cut = node.link.dead_hub = True
    run.now += 9
    run.wait()
    assert (node.relay.state, rank.may_start_a_relay()) == (state, prestarted)


SPAWN = {"call": 9, "parents": [[0, 1, 0]]}


def spawn_child(run, node, parent):
    """The child is up and sends to its parent, whose call has yet to return."""
    parent.note("spawning", **SPAWN, root=0, ticks=run.ticks())
    child = run.rank(node, size=1, spawned=True)
    child.note("spawned", size=1, ticks=run.ticks(), name="children")
    child.note("parents", first=1, count=1, ticks=run.ticks())
    child.call(peer=1)
    run.wait(1)
    return child


def test_an_open_question_about_a_spawn_does_not_hold_up_the_next_round(run, node, rank):
    spawn_child(run, node, rank)
    assert node.uplink.questions
    assert run.column("records", "rank") == []
    # The answer to the child's question needs this note, and nothing wakes the relay for it.
    rank.note("children", **SPAWN, first=1, count=1, ticks=run.ticks())
    rank.call(peer=1)
    run.wait(1)
    assert sorted(run.recording.table("records").select("rank", "peer").rows()) == [(0, 1), (1, 0)]


def test_a_sync_waits_for_calls_that_a_spawn_holds_back(run, node, rank):
    spawn_child(run, node, rank)
    responses = run.request(Sync(30))
    run.wait(1)
    assert responses == []
    rank.note("children", **SPAWN, first=1, count=1, ticks=run.ticks())
    run.wait(1)
    assert (responses, run.column("records", "rank")) == ([Response()], [1])


def test_a_successor_learns_again_who_was_spawned(run, node, rank):
    child = spawn_child(run, node, rank)
    rank.note("children", **SPAWN, first=1, count=1, ticks=run.ticks())
    run.wait(1)
    node.killed, successor = True, run.node(prestarted=False)
    rank.join(successor)
    child.join(successor).call(peer=1)
    run.wait(1)
    assert run.column("records", "peer", rank=1) == [0, 0]
