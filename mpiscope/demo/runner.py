"""Runs the demo's scenes on a scope's engines, and changes them when a page asks."""

import importlib.resources
import os
import tempfile
import textwrap
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import ipyparallel as ipp

import mpiscope
from mpiscope._errors import Error, IncompleteWarning
from mpiscope._log import say
from mpiscope._scope import Scope
from mpiscope.demo.scenes import ENGINES, RING_RECORDS, SCENES
from mpiscope.protocol.demo import TEMPORARY_KEY, CurrentScene, SceneRequest

_POLL_S = 0.2
_SCENE_TIMEOUT_S = 20.0


def run_demo(
    first: str,
    duration_s: float,
    output: Path | None,
    mpi: Path | None,
    audience_address: str | None,
) -> None:
    """Starts the engines, prints the dashboard's address, and runs scenes from `first` on."""
    os.environ["MPISCOPE_RING_RECORDS"] = str(RING_RECORDS)
    # One scene loses records on purpose, and the dashboard says so.
    warnings.simplefilter("ignore", IncompleteWarning)
    say(f"Starting {ENGINES} engines.")
    with (
        tempfile.TemporaryDirectory(prefix="mpiscope-demo-") as scratch,
        mpiscope.start(
            ENGINES,
            output=output or Path(scratch, "recording"),
            mpi=mpi,
            audience_address=audience_address,
        ) as scope,
    ):
        if output is None:
            scope._collector.update_info({TEMPORARY_KEY: True})
        url = scope.url
        runner = SceneRunner(scope, Path(scratch, "stop"), first)
        print(url, flush=True)
        say("Open that address in a browser. Ctrl-C stops the demo.")
        if audience_address is not None:
            say(f"The audience's link is {scope.audience_url}")
        runner.run_until(time.monotonic() + duration_s)
        say(f"The engines made {scope.profile()['calls'].sum():,} MPI calls.")


class SceneRunner:
    """Starts the scene `first`. It ends a scene by creating `stop_file`, which the engines see."""

    def __init__(self, scope: Scope, stop_file: Path, first: str) -> None:
        self._scope, self._lifecycle = scope, scope._lifecycle
        self._stop_file = stop_file
        # Reading this, unlike the scope, sends no request to the ranks.
        self._recording = mpiscope.open(scope.path)
        self._times_run: Counter[str] = Counter()
        self._prepared_generation: int | None = None
        self._cell: Any = None
        self._scene = first
        self._start_scene(first)

    def run_until(self, deadline: float) -> None:
        """Changes scenes as pages request until `deadline`, then ends the last unless it hangs."""
        while (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(left_s, _POLL_S))
            request = SceneRequest.from_info(self._recording.info())
            wanted = request.scene if request and request.scene in SCENES else self._scene
            # The banner's Restart comes on another thread.
            with self._lifecycle.lock:
                restarted = self._prepared_generation != self._lifecycle.generation
                if not restarted and self._cell.done():
                    self._raise_if_failed(self._cell)
                if restarted or wanted != self._scene:
                    self._end_scene(running=not restarted)
                    self._start_scene(wanted)
        self._stop_cell()

    def _load_solver(self, engines: Any) -> None:
        """Runs heat.py on the engines, once for each generation."""
        with self._lifecycle.lock:
            if self._prepared_generation != self._lifecycle.generation:
                solver = importlib.resources.files("mpiscope.demo").joinpath("heat.py")
                self._raise_if_failed(engines.execute(solver.read_text("utf-8"), block=False))
                self._raise_if_failed(engines.push({"flag": str(self._stop_file)}, block=False))
                self._prepared_generation = self._lifecycle.generation

    def _start_scene(self, name: str) -> None:
        scene, engines = SCENES[name], self._scope.client[:]
        self._load_solver(engines)
        for tool, keywords in scene.tools.items():
            self._scope.add_tool(name=tool, **keywords)
        self._times_run[name] += 1
        region = name if self._times_run[name] == 1 else f"{name}, take {self._times_run[name]}"
        self._stop_file.unlink(missing_ok=True)
        code = f"with mpiscope.region({region!r}):\n{textwrap.indent(scene.cell, '    ')}"
        self._scene, self._cell = name, engines.execute(code, block=False)
        # Pages cannot show a region that the recording does not have yet, and a short --duration
        # must not end the scene before a late rank has begun it.
        deadline = time.monotonic() + _SCENE_TIMEOUT_S
        while self._ranks_in(region) < ENGINES and time.monotonic() < deadline:
            time.sleep(_POLL_S / 2)
        current = CurrentScene(tuple(SCENES), name, scene.caption, region, scene.view)
        self._scope._collector.update_info(current.to_info())

    def _ranks_in(self, region: str) -> int:
        return self._recording.regions().filter(name=region).height

    def _end_scene(self, running: bool) -> None:
        if running and not self._stop_cell():
            self._scope.restart()
        for tool in SCENES[self._scene].tools:
            self._scope.remove_tool(tool)

    def _stop_cell(self) -> bool:
        """Tells the scene's cell to stop. Returns whether it did, which a hanging one cannot."""
        self._stop_file.touch()
        return not SCENES[self._scene].hangs and bool(self._cell.wait(_SCENE_TIMEOUT_S))

    def _raise_if_failed(self, result: Any) -> None:
        try:
            result.get()
        except (ipp.RemoteError, ipp.error.EngineError) as error:
            raise Error(f"The demo's program failed: {error}") from None
