"""The probe's C folders depend on each other in one direction."""

import re
from pathlib import Path

PROBE = Path(__file__).parents[3] / "mpiscope" / "probe"
# Each may include only itself and those before it. The files at the top may include all.
FOLDERS = [
    "abi",
    "include",
    "base",
    "loader",
    "glibc",
    "python",
    "process",
    "sampler",
    "mpit",
    "stack",
    "recorder",
    "executor",
    "reserve",
]


def test_no_folder_includes_a_later_one():
    edges = {
        (source.relative_to(PROBE).parts[0], included)
        for source in PROBE.glob("*/**/*.[ch]")
        for included in re.findall(r'#include "(\w+)/', source.read_text())
    }
    assert ("recorder", "process") in edges
    assert {edge for edge in edges if FOLDERS.index(edge[0]) < FOLDERS.index(edge[1])} == set()
