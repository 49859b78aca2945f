"""Each example of the page of findings has the finding that it is named for."""

import os
import re
from pathlib import Path

import pytest

from mpiscope.analysis.hangs.causes import HANGS

PAGE = (Path(__file__).parents[2] / "docs" / "findings.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
START = EXAMPLES.pop("start")
CHECKED = re.findall(r"### (\w+)", PAGE.partition("## With `--check`")[2].partition("\n## ")[0])
SLOW = re.findall(r"### (\w+)", PAGE.partition("## When a run hangs")[2])


def test_each_kind_has_a_short_example():
    assert list(EXAMPLES) == re.findall(r"^### (\w+)", PAGE, re.MULTILINE)
    assert list(EXAMPLES) == re.findall(r"\]\(#(\w+)\)", PAGE)
    assert set(HANGS) < set(EXAMPLES)
    assert max(len(code.splitlines()) for code in EXAMPLES.values()) <= 10


@pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")
@pytest.mark.parametrize("kind", EXAMPLES)
def test_the_example(kind, mpi, wait_until):
    if mpi.vendor != "Open MPI":
        pytest.skip("one example names Open MPI's variables")
    if kind in SLOW and "MPISCOPE_SLOW_EXAMPLES" not in os.environ:
        pytest.skip("it takes long; run `make test-slow-examples`")
    script = mpi.script(EXAMPLES[kind], f"{kind}.py")
    script.with_name("start.py").write_text(START)
    run = mpi.start(script, check=kind in CHECKED)
    if kind in HANGS:
        recording = run.recording
        wait_until(lambda: any(each.kind in HANGS for each in recording.diagnose()))
    else:
        run.wait()
    assert kind in [each.kind for each in run.recording.diagnose()]
