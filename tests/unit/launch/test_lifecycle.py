"""Restarting and closing a scope, with stand-ins for its cluster, hub and ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from mpiscope import Error
from mpiscope._lifecycle import Lifecycle, ScopeState, Settings

EVERYWHERE = {"name": "a", "variable": "MCA_a", "value": "1", "ranks": [0, 1], "everywhere": True}
ON_ONE = {"name": "b", "variable": "MCA_b", "value": "2", "ranks": [1], "everywhere": False}
STACKS = {0: [("delay", True)], 1: []}
RESTARTED = "Restarted 2 engines. Their variables and imports are gone."


@pytest.fixture
def parts():
    """The collaborators. Only the first generation has any settings."""
    parts = mock.Mock()
    parts.cluster.size = 2
    parts.settings_of.side_effect = lambda generation: (
        Settings([], {}) if generation else Settings([EVERYWHERE, ON_ONE], STACKS)
    )
    return parts


@pytest.fixture
def life(parts):
    return Lifecycle(
        parts.cluster, parts.collector, parts.control, parts.settings_of, parts.launch, parts.say
    )


def steps(parts):
    return [call[0] for call in parts.mock_calls]


def said(parts):
    return [call.args[0] for call in parts.say.mock_calls]


def test_a_restart_carries_cvars_and_stacks_into_the_next_generation(life, parts):
    life.restart()
    assert parts.mock_calls == [
        mock.call.collector.expect_end(),
        mock.call.settings_of(0),
        mock.call.cluster.stop_engines(),
        mock.call.collector.next_generation(),
        mock.call.launch(parts.cluster, {"MCA_a": "1"}),
        mock.call.control.tools.restore(parts.launch.return_value, STACKS),
        mock.call.control.set_cvar("b", "2", [1]),
        mock.call.say(RESTARTED),
    ]
    assert (life.state, life.generation) == (ScopeState.RUNNING, 1)
    life.restart()
    parts.launch.assert_called_with(parts.cluster, {})


@pytest.mark.parametrize("failure", [Error, KeyboardInterrupt])
def test_a_failed_restart_keeps_the_settings_for_the_next(life, parts, failure):
    parts.launch.side_effect = [failure, mock.sentinel.engines]
    with pytest.raises(failure):
        life.restart()
    assert life.state is ScopeState.RESTART_FAILED
    assert steps(parts)[-2:] == ["launch", "cluster.stop_engines"]

    life.restart()
    assert (life.state, life.generation) == (ScopeState.RUNNING, 2)
    parts.launch.assert_called_with(parts.cluster, {"MCA_a": "1"})
    parts.control.tools.restore.assert_called_once_with(mock.sentinel.engines, STACKS)
    parts.control.set_cvar.assert_called_once_with("b", "2", [1])


def test_what_cannot_be_restored_is_said_and_the_engines_run(life, parts):
    parts.control.tools.restore.side_effect = Error("No file.")
    parts.control.set_cvar.side_effect = Error("Read-only.")
    life.restart()
    assert life.state is ScopeState.RUNNING
    assert said(parts) == [
        "Not all tools could be put back. No file.",
        "b is no longer 2 on rank 1. Read-only.",
        RESTARTED,
    ]


def test_a_page_restarts_only_the_generation_that_it_shows(life, parts):
    life.restart_for_page(0)
    life.restart_for_page(0)
    life.close(parts.clean_up)
    life.restart_for_page(1)
    assert (life.generation, said(parts)) == (1, [RESTARTED])


def test_a_failed_restart_for_a_page_is_said(life, parts):
    parts.launch.side_effect = Error("No nodes.")
    life.restart_for_page(0)
    assert life.state is ScopeState.RESTART_FAILED
    assert said(parts) == ["The restart failed. No nodes."]


def test_close_cancels_a_restart_and_cleans_up_after_it(life, parts):
    queued, cancelled = threading.Event(), threading.Event()

    def wait_in_the_queue(*_):
        queued.set()
        assert cancelled.wait(60)
        raise Error("Cancelled.")

    parts.launch.side_effect = wait_in_the_queue
    parts.cluster.cancel_start.side_effect = cancelled.set
    with ThreadPoolExecutor() as pool:
        restart = pool.submit(life.restart)
        assert queued.wait(60)
        assert life.state is ScopeState.RESTARTING
        life.close(parts.clean_up)
    assert str(restart.exception()) == "Cancelled."
    assert steps(parts)[-3:] == ["cluster.cancel_start", "cluster.stop_engines", "clean_up"]
    assert life.state is ScopeState.CLOSED


def test_a_scope_that_the_restarting_thread_closes_stays_closed(life, parts):
    parts.launch.side_effect = lambda *_: life.close(parts.clean_up)
    life.restart()
    assert life.state is ScopeState.CLOSED


def test_a_closed_scope_cleans_up_once_and_refuses_a_restart(life, parts):
    life.close(parts.clean_up)
    life.close(parts.clean_up)
    parts.clean_up.assert_called_once_with()
    with pytest.raises(Error, match="This scope is closed"):
        life.restart()


def test_attached_engines_are_not_restarted_but_can_be_closed(life, parts):
    life.cluster = None
    with pytest.raises(Error, match="were attached"):
        life.restart()
    assert life.state is ScopeState.RUNNING
    life.close(parts.clean_up)
    assert steps(parts) == ["clean_up"]
