"""A scope's tunings, one at a time, whether its user has called `tune` or pressed the button."""

import contextlib
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from mpiscope._errors import Error
from mpiscope._log import log
from mpiscope.analysis import display
from mpiscope.analysis.tuning import Tuning, as_html, as_text, trial_text, trials_table
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.control.tuning import tuner
from mpiscope.control.tuning.candidates import Named, check_named
from mpiscope.control.tuning.function import EngineAccess, Function
from mpiscope.launch.ipyparallel import notebook
from mpiscope.mpit._values import spell
from mpiscope.protocol.tuning import TuningState
from mpiscope.rank import trials

_Show = Callable[[TuningState], None]


class _StoppedError(Exception):
    pass


class EngineTuner:
    def __init__(self, engines: EngineAccess, hub: HubClient) -> None:
        self._engines, self._hub, self._say = engines, hub, engines.say
        self._numbers = itertools.count(1)
        # Held by the thread that tunes.
        self._lock = threading.RLock()
        self._stopping = threading.Event()

    def tune(self, function: Callable[[], object], cvars: object, seconds: float) -> Tuning:
        named, load = check_named(cvars), (trials.load_function, pickled(function))
        name = getattr(function, "__name__", "the function")
        state = TuningState(
            f"{name}()" if name.isidentifier() else name, tuner.check_seconds(seconds)
        )
        self.wait()
        with self._lock, _progress(self._say) as show:
            try:
                self._run(load, named, state, show)
            except _StoppedError:
                log.debug("The tuning was stopped from a page")
        self._say(" ".join([state.verdict or "", *state.notes]))
        # A value goes back in the type that it came in.
        given = {(n, spell(v)): v for n, values in (named or {}).items() for v in values or ()}
        best = {name: given.get((name, value), value) for name, value in state.cvars.items()}
        return Tuning(best, state.speedup, state.interval, trials_table(state), state)

    def start_on_cell(self, label: str, code: str) -> None:
        """Tunes on another thread, unless a tuning is under way."""

        def run() -> None:
            if not self._lock.acquire(blocking=False):
                return
            state = TuningState(label, tuner.DEFAULT_SECONDS)
            try:
                self._run((trials.load_cell, label, code), None, state, lambda state: None)
            except Exception as error:
                if not isinstance(error, Error | _StoppedError):
                    log.warning("Failed while tuning for a page", exc_info=True)
            finally:
                self._lock.release()
            self._say(f"The tuning of {label} has ended.\n{as_text(state)}")

        threading.Thread(target=run, name="mpiscope tuner", daemon=True).start()

    def stop(self, wait: bool = False) -> None:
        """Ends the tuning that is under way, if any."""
        self._stopping.set()
        if wait:
            with self._lock:
                pass

    def wait(self) -> None:
        """Returns once no other thread is tuning."""
        if not self._lock.acquire(blocking=False):
            self._say("Waiting for the tuning to finish. The Variables view can stop it.")
            self._lock.acquire()
        self._lock.release()

    def _run(
        self, load: tuple[Any, ...], named: Named | None, state: TuningState, show: _Show
    ) -> None:
        def publish() -> None:
            self._hub.update_info(state.to_info())
            show(state)

        def check() -> None:
            if self._stopping.is_set():
                raise _StoppedError

        self._stopping.clear()
        risk = "ends the tuning" if self._engines.restart is None else "restarts them"
        self._say(
            f"Tuning will run {state.subject} many times on every rank, for up to "
            f"{state.budget_s:,g} s. The engines' cvars are put back afterwards. A setting that "
            f"crashes or hangs the engines {risk}, and their variables are then lost."
        )
        with Function(self._engines, load, f"tuning {next(self._numbers)}", check) as function:
            tuner.tune(function, named, state, publish)


def pickled(function: object) -> bytes:
    if not callable(function):
        raise Error(f"tune needs a function that takes no arguments, not {function!r:.80}.")
    # Functions with the same globals share them again when they are unpickled together.
    in_notebook = types.FunctionType((lambda: None).__code__, vars(sys.modules["__main__"]))
    try:
        return bytes(cloudpickle.dumps((function, in_notebook)))
    except Exception as error:
        raise Error(
            f"The function cannot be copied to the engines: {error}. Make that object in the "
            "function, or in a %%px cell."
        ) from None


@contextlib.contextmanager
def _progress(say: Callable[[str], None]) -> Iterator[_Show]:
    """In a notebook, a plot that grows and goes at the end. Elsewhere a line for each trial."""
    if getattr(notebook.current_shell(), "kernel", None) is None:
        yield lambda state: say(trial_text(state)) if state.trials and not state.verdict else None
        return
    from IPython.display import DisplayHandle

    handle: Any = DisplayHandle()  # type: ignore[no-untyped-call]
    handle.display({"text/plain": ""}, raw=True)

    def show(state: TuningState) -> None:
        html = display.output(as_html(state, is_running=True))
        handle.update({"text/html": html, "text/plain": "Tuning…"}, raw=True)

    try:
        yield show
    finally:
        handle.update({"text/plain": ""}, raw=True)
