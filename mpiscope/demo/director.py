"""Runs the demo's scenes on a scope's engines, and changes them when a page asks."""

import importlib.resources
import textwrap
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ipyparallel as ipp

import mpiscope
from mpiscope._errors import Error
from mpiscope._scope import Scope, between_restarts, update_info
from mpiscope.demo.scenes import ENGINES, SCENES
from mpiscope.protocol.demo import REQUESTED_SCENE_KEY, STAGE_KEY, Stage

_LOOK_S = 0.2
_LEAVE_S = 20.0


class Director:
    """`flag` is a path that the engines can see. A scene ends once a file is there."""

    def __init__(self, scope: Scope, flag: Path, first: str) -> None:
        self._scope = scope
        self._flag = flag
        # Unlike the scope, this asks the ranks for nothing.
        self._recording = mpiscope.open(scope.path)
        self._takes: Counter[str] = Counter()
        self._prepared_generation: int | None = None
        self._cell: Any = None
        self._scene = first
        self._enter(first)

    def play(self, deadline: float) -> None:
        """Follow the pages' wishes until then, and let the last scene end if it can."""
        while (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(left_s, _LOOK_S))
            wish = self._recording.info().get(REQUESTED_SCENE_KEY)
            # The banner's Restart comes on another thread.
            with between_restarts(self._scope) as generation:
                restarted = self._prepared_generation != generation
                if not restarted and self._cell.done():
                    self._check(self._cell)
                if restarted or (wish in SCENES and wish != self._scene):
                    self._leave(running=not restarted)
                    self._enter(wish if wish in SCENES else self._scene)
        self._stop_cell()

    def _prepare(self, engines: Any) -> None:
        """Give the solver to engines that are new."""
        with between_restarts(self._scope) as generation:
            if self._prepared_generation != generation:
                solver = importlib.resources.files("mpiscope.demo").joinpath("heat.py")
                self._check(engines.execute(solver.read_text("utf-8"), block=False))
                self._check(engines.push({"flag": str(self._flag)}, block=False))
                self._prepared_generation = generation

    def _enter(self, name: str) -> None:
        scene, engines = SCENES[name], self._scope.client[:]
        self._prepare(engines)
        for tool, keywords in scene.tools.items():
            self._scope.add_tool(name=tool, **keywords)
        self._takes[name] += 1
        region = name if self._takes[name] == 1 else f"{name}, take {self._takes[name]}"
        self._flag.unlink(missing_ok=True)
        code = f"with mpiscope.region({region!r}):\n{textwrap.indent(scene.cell, '    ')}"
        self._scene, self._cell = name, engines.execute(code, block=False)
        # Pages cannot show a region that the recording does not have yet, and a short --duration
        # must not end the scene before a late rank has begun it.
        deadline = time.monotonic() + _LEAVE_S
        while self._ranks_in(region) < ENGINES and time.monotonic() < deadline:
            time.sleep(_LOOK_S / 2)
        stage = Stage(tuple(SCENES), name, scene.caption, region, scene.view)
        update_info(self._scope, {STAGE_KEY: asdict(stage)})

    def _ranks_in(self, region: str) -> int:
        return self._recording.regions().filter(name=region).height

    def _leave(self, running: bool) -> None:
        if running and not self._stop_cell():
            self._scope.restart()
        for tool in SCENES[self._scene].tools:
            self._scope.remove_tool(tool)

    def _stop_cell(self) -> bool:
        """Whether the engines are idle now."""
        self._flag.touch()
        return not SCENES[self._scene].hangs and bool(self._cell.wait(_LEAVE_S))

    def _check(self, request: Any) -> None:
        try:
            request.get()
        except (ipp.RemoteError, ipp.error.EngineError) as error:
            raise Error(f"The demo's program failed: {error}") from None
