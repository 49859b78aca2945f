"""Restarting and closing a scope, with stand-ins for its cluster, hub and ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from mpiscope import Error
from mpiscope._lifecycle import Lifecycle, ScopeState, Settings
from mpiscope.launch.ipyparallel.launchers import LaunchError


def written(name, value, ranks=(0, 1), refused=False):
    row = {"name": name, "variable": f"MCA_{name}", "value": value, "ranks": list(ranks)}
    return row | {"everywhere": len(ranks) == 2, "refused": refused}


EVERYWHERE, ON_ONE = written("a", "1"), written("b", "2", [1])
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
        mock.call.collector.update_info({"restarting": True}),
        mock.call.collector.expect_end(),
        mock.call.settings_of(0),
        mock.call.cluster.stop_engines(),
        mock.call.collector.next_generation(),
        mock.call.launch(parts.cluster, {"MCA_a": "1"}),
        mock.call.control.tools.restore(parts.launch.return_value, STACKS),
        mock.call.control.set_cvar("b", "2", [1]),
        mock.call.collector.update_info({"restarting": False}),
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
    assert steps(parts)[-3:] == ["launch", "cluster.stop_engines", "collector.update_info"]
    parts.collector.update_info.assert_called_with({"restarting": False})

    life.restart()
    assert (life.state, life.generation) == (ScopeState.RUNNING, 2)
    parts.launch.assert_called_with(parts.cluster, {"MCA_a": "1"})
    parts.control.tools.restore.assert_called_once_with(mock.sentinel.engines, STACKS)
    parts.control.set_cvar.assert_called_once_with("b", "2", [1])


def restart_with(life, parts, *cvars):
    """Restarts with these written cvars, and gives the environment of each launch."""
    parts.reset_mock()
    parts.settings_of.side_effect = lambda _: Settings(list(cvars), {})
    life.restart()
    return [call.args[1] for call in parts.launch.call_args_list]


def test_a_refused_value_is_named_and_the_last_good_one_kept(life, parts):
    restart_with(life, parts, written("a", "1"))
    cvars = written("a", "2", refused=True), written("b", "x", refused=True), written("c", "3")
    assert restart_with(life, parts, *cvars) == [{"MCA_a": "1", "MCA_c": "3"}]
    assert said(parts) == ["Left out a=2 and b=x, with which MPI does not start.", RESTARTED]


def test_a_launch_that_fails_is_made_again_without_the_new_values(life, parts):
    restart_with(life, parts, written("a", "1"))
    parts.launch.side_effect = [LaunchError("Ended."), mock.sentinel.engines]
    launches = restart_with(life, parts, written("a", "1"), written("b", "x"))
    assert launches == [{"MCA_a": "1", "MCA_b": "x"}, {"MCA_a": "1"}]
    assert life.state is ScopeState.RUNNING
    assert said(parts)[1].startswith("They started without b=x.")


def test_values_are_kept_if_the_launch_fails_without_them_too(life, parts):
    parts.launch.side_effect = [LaunchError("First."), LaunchError("No nodes."), mock.DEFAULT]
    with pytest.raises(LaunchError, match="No nodes"):
        life.restart()
    life.restart()
    parts.launch.assert_called_with(parts.cluster, {"MCA_a": "1"})


def test_other_threads_wait_until_all_is_restored(life, parts):
    waiting = threading.Event()
    parts.say.side_effect = lambda text: waiting.set()

    def use_the_engines():
        life.wait_for_restart()
        return life.state, parts.control.set_cvar.called

    def launch(*_):
        life.wait_for_restart()
        users.append(pool.submit(use_the_engines))
        assert waiting.wait(60)

    users, parts.launch.side_effect = [], launch
    with ThreadPoolExecutor() as pool:
        life.restart()
    assert users[0].result() == (ScopeState.RUNNING, True)
    assert said(parts) == ["Waiting for the restart to finish.", RESTARTED]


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
    assert steps(parts)[-4:-2] == ["cluster.cancel_start", "cluster.stop_engines"]
    assert steps(parts)[-1] == "clean_up"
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
