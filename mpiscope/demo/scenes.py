"""The demo's scenes. Each is a cell that runs after heat.py, until `told_to_stop(flag)`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mpiscope.rank.tool import Tool

ENGINES = 4
# Small enough for a burst to overflow, however quick the relay is. The solver fits many times.
RING_RECORDS = 4096


@dataclass(frozen=True)
class Scene:
    """A cell to run, what pages say of it, and the view that they open for it.

    `tools` has the keywords of `add_tool` under each tool's name. A scene that `hangs` can be
    ended only by a restart.
    """

    caption: str
    view: str
    cell: str
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    hangs: bool = False


class CountSends(Tool):
    def initialize(self) -> None:
        self.sends = self.add_pvar("halo_sends", "counter")

    def MPI_Isend(self, call: Any) -> Any:
        self.sends.value += 1
        return call.proceed()


_SOLVE = """\
while not told_to_stop(flag):
    plate.solve(seconds=0.2)
"""

_IMBALANCED = """\
import math

def react(burning_cells):
    return sum(math.exp(-1 / (1 + cell)) for cell in range(burning_cells))

burning = 3_000_000 if MPI.COMM_WORLD.rank == 2 else 100_000
while not told_to_stop(flag):
    react(burning)
    plate.solve(seconds=0)
"""

_DEADLOCKED = """\
comm = MPI.COMM_WORLD
comm.Recv(plate.heat[0], source=(comm.rank - 1) % comm.size)
comm.Send(plate.heat[-2], dest=(comm.rank + 1) % comm.size)
"""

_DROPPING = """\
nothing = bytearray()
while not told_to_stop(flag):
    for _ in range(100_000 if MPI.COMM_WORLD.rank % 2 else 0):
        MPI.COMM_WORLD.Send(nothing, MPI.PROC_NULL)
    plate.solve(seconds=1)
"""

SCENES = {
    "healthy": Scene(
        "Heat spreads through a plate, cut into four equal strips. Before each step, neighbours "
        "exchange their edge rows.",
        "timeline",
        _SOLVE,
    ),
    "imbalanced": Scene(
        "Rank 2's strip is on fire, so it spends far longer in react(). Source has that line, and "
        "the one in which the others wait for it.",
        "source",
        _IMBALANCED,
    ),
    "deadlocked": Scene(
        "Every rank receives before it sends, so none ever sends. After 3 s, mpiscope says why.",
        "diagnosis",
        _DEADLOCKED,
        hangs=True,
    ),
    "dropping": Scene(
        f"Ranks 1 and 3 make bursts of 100,000 calls into rings of {RING_RECORDS:,} records. "
        "Single calls are lost and counted; the totals in Call sites stay exact.",
        "dropped",
        _DROPPING,
    ),
    "stacked tools": Scene(
        "A Python tool counts sends, another tool makes them synchronous, and a third delays "
        "those of rank 1. Move or switch a layer, and watch Overview.",
        "tool_stack",
        _SOLVE,
        tools={
            "count_sends": {"tool": CountSends()},
            "sync_sends": {"tool": "sync_sends"},
            "delay": {"tool": "delay", "options": {"seconds": 0.002}, "ranks": [1]},
        },
    ),
}
