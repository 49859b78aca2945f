"""The agent's states and turns, with stand-ins for the C core and for MPI_T."""

import json
from unittest import mock

import pytest

from mpiscope.protocol import commands
from mpiscope.rank import agent as agent_module
from mpiscope.rank.agent import Agent, AgentState
from mpiscope.rank.cell_gate import CellGate

NEEDS_MPI = commands.Unsubscribe("event")


@pytest.fixture
def monitor():
    with mock.patch.multiple(
        agent_module, Monitor=mock.DEFAULT, ThreadSampler=mock.DEFAULT, ToolStack=mock.DEFAULT
    ) as classes:
        monitor = classes["Monitor"].return_value
        monitor.calls_mpi = lambda command: command.calls_mpi
        monitor.handle.return_value = "result"
        yield monitor


@pytest.fixture
def agent(monitor):
    probe = mock.MagicMock(thread_level="multiple", replies=[])
    probe.reply = lambda request, value=None, error=None: probe.replies.append(error or value)
    return Agent(probe)


def send(agent, command=NEEDS_MPI, now_s=0.0):
    """Returns the replies that the command got at once."""
    agent.probe.replies.clear()
    name, args = commands.encode(command)
    agent._receive(json.dumps({"id": 1, "name": name, "args": args}).encode(), now_s)
    return agent.probe.replies


def test_commands_about_mpi_t_work_only_while_mpi_is_initialized(agent, monitor):
    assert send(agent) == ["MPI is not initialized yet"]
    assert send(agent, commands.Refresh()) == [None]
    agent.on_mpi_up()
    assert send(agent) == ["result"]
    agent.on_mpi_down()
    monitor.release.assert_called_once()
    assert send(agent) == ["MPI has been finalized"]
    agent.on_mpi_up()
    assert agent.state is AgentState.MONITORING


def test_a_failure_ends_monitoring_and_does_not_reach_the_program(agent, monitor):
    agent.on_mpi_up()
    monitor.pvars.end_watches_on.side_effect = KeyError(7)
    agent.on_free(7)
    monitor.release.assert_called_once()
    agent.probe.tell_user.assert_called_once()
    assert send(agent) == ["the agent has failed (KeyError: 7)"]


def test_a_forked_child_never_calls_mpi_again(agent, monitor):
    agent.probe.thread_level = "single"
    agent.on_mpi_up()
    monitor.reset_mock()
    agent.abandon()
    for event in (agent.on_mpi_up, agent.take_turn, agent.end_cell, agent.on_mpi_down):
        event()
    assert (agent.state, monitor.mock_calls) == (AgentState.STOPPED, [])


def test_below_thread_multiple_a_command_waits_for_a_turn_but_not_for_ever(agent, monitor):
    agent.probe.thread_level = "funneled"
    agent.on_mpi_up()
    assert send(agent, commands.IsWritePending("cvar", "id")) == ["result"]
    replies = send(agent, now_s=10)
    agent._tick(now_s=12)
    assert replies == []
    agent.take_turn()
    assert replies == ["result"]

    send(agent, now_s=20)
    agent._tick(now_s=24)
    agent.take_turn()
    (refusal,) = replies
    assert refusal.startswith("MPI runs at THREAD_FUNNELED")


def test_only_an_idle_engine_is_held_and_by_one_write_until_that_expires():
    gate = CellGate()
    assert not gate.hold("first", 5, now_s=10)
    gate.wake, gate.in_cell = print, True
    assert not gate.hold("first", 5, now_s=10)
    gate.in_cell = False
    assert gate.hold("first", 5, now_s=10)
    assert not gate.hold("second", 5, now_s=14)
    assert gate.hold("second", 5, now_s=15)
    assert gate.hold("second", 0, now_s=16)
    assert not gate.is_held(now_s=16)
