"""Commands on their way to a rank, and their results on the way back."""

import inspect
import json
import re

import msgspec
import pytest

import mpiscope
from mpiscope.collect.relay.mpit.policy import Policy
from mpiscope.protocol import commands as c
from mpiscope.protocol import notes
from mpiscope.protocol.tool_layers import Layer
from mpiscope.rank.tool_stack import ToolStack

EXAMPLES = [
    (c.Refresh(), None),
    (c.CheckCvar("x", [1, 2.5]), c.CvarPlan("1:2.5", "all_eq", None, 4, True)),
    (c.WriteCvar("x", "é", only_if_held=True), "before"),
    (c.HoldEngine("id", 1.5), c.Progress({str(2**64 - 1): c.CommProgress(3, 2, False)}, 1)),
    (c.HoldEngine("id", 0), None),
    (c.DeferWrite("x", "id", "1", "busy"), None),
    (c.IsWritePending("x", "id"), True),
    (c.UpdatePendingWrite("x", "id", "refused", failed=True), None),
    (c.Watch("x", "timer", "comm 2", ["17"], force=True), False),
    (c.Unwatch("x"), None),
    (c.Subscribe("x", "none", check_only=True), "a warning"),
    (c.Unsubscribe("x"), None),
    (c.ListTools(), [Layer("delay", 3, "builtin", True)]),
    (c.PrepareTool("key", "delay:seconds=1"), None),
    (c.CommitTool("key", None), "delay#2"),
    (c.DiscardTool("key"), None),
    (c.MoveTool("delay", 2), None),
    (c.EnableTool("delay", False), None),
    (c.RemoveTool("delay"), None),
]


@pytest.mark.parametrize(("command", "result"), EXAMPLES, ids=lambda each: type(each).__name__)
def test_a_command_and_its_result_arrive_as_they_were_sent(command, result):
    assert c.decode(*json.loads(json.dumps(c.encode(command)))) == command
    sent = json.loads(notes.encode(notes.ReplyNote(1, result)))["value"]
    assert repr(msgspec.convert(sent, c.result_type(command))) == repr(result)


def test_every_command_has_an_example_and_a_case():
    assert {type(command) for command, _ in EXAMPLES} == set(c.TYPES.values())
    for family, handler in ((c.MpitCommand, Policy.steps), (c.StackCommand, ToolStack.handle)):
        cases = re.findall(r"case commands\.(\w+)", inspect.getsource(handler))
        assert sorted(cases) == sorted(kind.__name__ for kind in family.__subclasses__())


def test_an_unknown_command_is_refused_by_name():
    with pytest.raises(mpiscope.Error, match="no command 'Explode'"):
        c.decode("Explode", {})
