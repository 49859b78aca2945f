"""Changes happen on all ranks or on none. The ranks here are a small model behind a fake hub."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest

import mpiscope
from mpiscope.control import cvars
from mpiscope.control.job import JobControl
from mpiscope.protocol import commands as c
from mpiscope.protocol.client_hub import Reply, Response
from mpiscope.protocol.tool_layers import Layer


class Rank:
    def __init__(self):
        self.value, self.scope, self.is_engine = "old", "local", True
        self.progress, self.held = c.Progress({}, 0), False
        # The deferred write's id, and the reasons that were recorded for it.
        self.pending, self.reasons = None, []
        self.watches, self.tools, self.prepared = set(), {}, {}
        self.refuses = lambda command: False

    def handle(self, command):
        match command:
            case c.CheckCvar(_, value):
                return c.CvarPlan(str(value), self.scope, None, 3, self.is_engine)
            case c.WriteCvar(_, value, only_if_held):
                assert self.held == only_if_held or command.undo
                before, self.value, self.pending = self.value, value, None
                return before
            case c.HoldEngine(_, seconds):
                self.held = seconds > 0
                return self.progress
            case c.DeferWrite(_, write_id, _, reason):
                self.pending, self.reasons = write_id, [reason]
            case c.IsWritePending(_, write_id):
                return self.pending == write_id
            case c.UpdatePendingWrite(_, _, reason, failed):
                self.reasons.append(reason)
                self.pending = None if failed else self.pending
            case c.Watch(name, check_only=check_only):
                self.watches |= set() if check_only else {name}
                return True
            case c.Unwatch(name):
                self.watches.remove(name)
            case c.ListTools():
                return [Layer(name, 0, "c", on) for name, on in self.tools.items()]
            case c.PrepareTool(key, spec):
                self.prepared[key] = spec.partition(":")[0]
            case c.CommitTool(key, position):
                return self.place(self.prepared.pop(key), position, True)
            case c.DiscardTool(key):
                self.prepared.pop(key, None)
            case c.MoveTool(name, position):
                self.place(name, position, self.tools.pop(name))
            case c.EnableTool(name, enabled):
                self.tools[name] = enabled
            case c.RemoveTool(name):
                del self.tools[name]
        return None

    def place(self, name, position, enabled):
        layers = list(self.tools.items())
        layers.insert(len(layers) if position is None else position - 1, (name, enabled))
        self.tools = dict(layers)
        return name


class Hub:
    def __init__(self, ranks):
        self.ranks = ranks

    def ask(self, request, timeout_s):
        command = c.decode(request.name, json.loads(json.dumps(request.args)))
        replies = {
            number: Reply(error="refused")
            if self.ranks[number].refuses(command)
            else Reply(json.loads(json.dumps(self.ranks[number].handle(command))))
            for number in (range(len(self.ranks)) if request.ranks is None else request.ranks)
        }
        return Response(replies=replies)


@pytest.fixture
def ranks():
    return [Rank(), Rank(), Rank()]


@pytest.fixture
def control(ranks):
    """As the dashboard has it, without engines."""
    with mock.patch.object(JobControl, "_rank_count", return_value=3):
        yield JobControl(Hub(ranks), snapshot=None)


@pytest.fixture
def retry(ranks):
    """Gives the cvar a collective scope. `retry(*steps)` retries its write after each step."""
    for rank in ranks:
        rank.scope = "all_eq"

    def retry(*steps):
        started, steps = thread.call_args.kwargs, iter(steps)
        with mock.patch.object(cvars, "time", SimpleNamespace(sleep=lambda _: next(steps)())):
            started["target"](*started["args"])
        assert list(steps) == []

    with mock.patch.object(cvars, "threading") as threading:
        thread = threading.Thread
        yield retry


def each(ranks, attribute):
    return [getattr(rank, attribute) for rank in ranks]


def test_a_local_cvar_is_written_on_the_chosen_ranks(control, ranks):
    assert control.set_cvar("x", 5, ranks=[0, 2]).state == "written"
    assert each(ranks, "value") == ["5", "old", "5"]


@pytest.mark.parametrize("refused", [c.CheckCvar, c.WriteCvar])
def test_a_write_that_one_rank_refuses_leaves_each_its_old_value(control, ranks, refused):
    ranks[0].value = "other"
    ranks[1].refuses = lambda command: isinstance(command, refused)
    with pytest.raises(mpiscope.Error, match=r"^On rank 1: refused\.$"):
        control.set_cvar("x", 5)
    assert each(ranks, "value") == ["other", "old", "old"]


def test_a_write_that_cannot_be_undone_says_where(control, ranks):
    ranks[1].refuses = lambda command: isinstance(command, c.WriteCvar)
    ranks[2].refuses = lambda command: getattr(command, "undo", False)
    with pytest.raises(mpiscope.Error, match="could not be put back on rank 2"):
        control.set_cvar("x", 5)


def test_a_collective_write_needs_all_ranks_and_engines(control, ranks, retry):
    with pytest.raises(mpiscope.Error, match="cannot be written on rank 0 alone"):
        control.set_cvar("x", 5, ranks=0)
    ranks[2].is_engine = False
    with pytest.raises(mpiscope.Error, match="Set it at launch: --cvar x=5"):
        control.set_cvar("x", 5)
    assert each(ranks, "value") == ["old"] * 3


def progress(collectives, members=3, key_is_sure=True):
    return c.Progress({"key": c.CommProgress(collectives, members, key_is_sure)}, 0)


@pytest.mark.parametrize(
    ("others", "last", "obstacle"),
    [
        (progress(4), progress(4), None),
        (progress(4), None, "the end of the cell on rank 2"),
        (progress(4), c.Progress({}, 1), "a collective to complete on rank 2"),
        (progress(4), progress(3), "rank 2 to make a collective"),
        (progress(0), c.Progress({}, 0), "a communicator of ranks 0 and 1"),
        (progress(0, key_is_sure=False), c.Progress({}, 0), None),
        (progress(1, key_is_sure=False), c.Progress({}, 0), "a communicator of ranks 0 and 1"),
    ],
)
def test_a_collective_write_waits_until_the_ranks_are_level(
    control, ranks, retry, others, last, obstacle
):
    ranks[0].progress, ranks[1].progress, ranks[2].progress = others, others, last
    outcome = control.set_cvar("x", 5)
    assert each(ranks, "held") == [False] * 3
    if obstacle is None:
        assert (outcome.state, each(ranks, "value")) == ("written", ["5"] * 3)
    else:
        assert (outcome.state, each(ranks, "value")) == ("pending", ["old"] * 3)
        assert obstacle in outcome.warnings[0]


def test_a_pending_write_records_each_new_obstacle_and_is_then_made(control, ranks, retry):
    def reach(progress):
        return lambda: setattr(ranks[2], "progress", progress)

    ranks[2].progress = None
    control.set_cvar("x", 5)
    retry(reach(None), reach(c.Progress({}, 1)), reach(c.Progress({}, 0)))
    assert each(ranks, "value") == ["5"] * 3
    assert ranks[0].reasons == [
        "It waits for the end of the cell on rank 2.",
        "It waits for a collective to complete on rank 2.",
    ]


def test_a_pending_write_that_was_replaced_meanwhile_is_not_made(control, ranks, retry):
    def write_again():
        ranks[2].progress = c.Progress({}, 0)
        control.set_cvar("x", 6)

    ranks[2].progress = None
    control.set_cvar("x", 5)
    retry(write_again)
    assert each(ranks, "value") == ["6"] * 3


@pytest.mark.parametrize(
    ("name", "value", "ranks_given", "reason"),
    [
        (7, 1, None, "must be given by its name"),
        ("x", None, None, "must be a number"),
        ("x", "y" * 100_001, None, "which no cvar holds"),
        ("x", 1, [3], "ranks 0 to 2"),
    ],
    ids=["name", "value", "length", "ranks"],
)
def test_bad_arguments_are_refused(control, name, value, ranks_given, reason):
    with pytest.raises(mpiscope.Error, match=reason):
        control.set_cvar(name, value, ranks_given)


def test_a_job_that_has_ended_cannot_be_changed(control, ranks):
    ranks.clear()
    with pytest.raises(mpiscope.Error, match="No rank is running"):
        control.unsubscribe("event")


def test_a_watch_that_one_rank_fails_to_start_is_ended_on_the_others(control, ranks):
    control.watch("first")
    ranks[1].refuses = lambda command: isinstance(command, c.Watch) and not command.check_only
    with pytest.raises(mpiscope.Error, match="On rank 1: refused"):
        control.watch("second")
    assert each(ranks, "watches") == [{"first"}] * 3


def test_a_tool_that_one_rank_refuses_is_discarded_on_all(control, ranks):
    ranks[1].refuses = lambda command: isinstance(command, c.PrepareTool)
    with pytest.raises(mpiscope.Error, match="On rank 1: refused"):
        control.tools.add("delay")
    assert each(ranks, "tools") == each(ranks, "prepared") == [{}] * 3


def test_a_tool_changes_where_it_is_unless_a_chosen_rank_lacks_it(control, ranks):
    control.tools.add("delay", ranks=[0, 1])
    with pytest.raises(mpiscope.Error, match="On rank 2: There is no tool named delay"):
        control.tools.remove("delay", ranks=[1, 2])
    control.tools.enable("delay", False)
    assert each(ranks, "tools") == [{"delay": False}, {"delay": False}, {}]


def test_a_move_must_fit_the_shortest_stack(control, ranks):
    control.tools.add("delay")
    control.tools.add("sync_sends", ranks=0)
    with pytest.raises(mpiscope.Error, match="from 1 to 1, not 2"):
        control.tools.move("delay", 2)
    assert list(ranks[0].tools) == ["delay", "sync_sends"]


def test_a_python_tool_needs_engines(control):
    with pytest.raises(mpiscope.Error, match="only through the scope"):
        control.tools.add(mpiscope.Tool())


def test_new_engines_get_the_stacks_of_the_old(control, ranks):
    control.tools.add("added", ranks=[1, 2])
    wanted = {
        0: [("second", True), ("first", False)],
        1: [("first", True), ("added", False), ("second", True)],
        2: [("added", True), ("loaded by the program", True)],
    }
    for rank in ranks:
        rank.tools = {"first": True, "second": True}
    control.tools.restore(SimpleNamespace(ids=[0, 1, 2]), wanted)
    assert [list(rank.tools.items()) for rank in ranks] == [wanted[0], wanted[1], wanted[2][:1]]
