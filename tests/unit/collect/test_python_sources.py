"""Python's frames, and the table `sources`."""

import json.decoder
import re
import sys
import time
from pathlib import Path

import polars as pl
import pytest

import mpiscope
from mpiscope.analysis.query.sources import source_text
from mpiscope.collect.kept_sources import KeptSources
from mpiscope.collect.sources import PythonSources
from mpiscope.protocol.batch import Frame
from mpiscope.rank import core
from mpiscope.recording.reader import Reader


@pytest.mark.parametrize(
    ("file", "library"),
    [
        (json.decoder.__file__, "json"),
        (json.__file__.replace("json/__init__", "threading"), "threading"),
        ("<frozen importlib._bootstrap>", "importlib"),
        ("/env/lib/python3.11/site-packages/mpi4py/util/pkl5.py", "mpi4py"),
        (core.__file__, "mpiscope"),
        ("/home/me/solver.py", None),
        ("<string>", None),
    ],
)
def test_a_frame_has_its_library(file, library):
    assert PythonSources(0).frame(file, 1, "f", None).library == library


def test_text_run_by_exec_is_its_callers():
    for library in ("collections", None):
        caller = Frame("f", "file.py", 1, None, library)
        assert PythonSources(0).frame("<string>", 1, "<module>", caller).library == library


def test_the_probe_has_the_same_rule_for_what_is_installed():
    text = (Path(mpiscope.__file__).parent / "probe/python/frames.c").read_text()
    text = text.replace(
        '" STANDARD_LIBRARY(PY_MAJOR_VERSION, PY_MINOR_VERSION)',
        f'/python3.{sys.version_info.minor}/"',
    )
    places = re.search(r"places\[] = \{(.*?)}", text, re.DOTALL)[1]
    assert tuple(re.findall(r'"(.*)"', places)) == core._INSTALLED


def test_an_edit_never_shows_as_the_code_of_a_rank_that_started_before(tmp_path, wait_until):
    read, unread = tmp_path / "read.py", tmp_path / "unread.py"
    for path in (read, unread):
        path.write_text("one()\n\f\nthree()\n")
    before = PythonSources(started_ns := time.time_ns())
    assert before.code(str(read), 1) == "one()"
    # The clock of files is coarse.
    wait_until(lambda: tmp_path.touch() or tmp_path.stat().st_ctime_ns > started_ns)
    for path in (read, unread):
        path.write_text("# new\none()\ntwo()\n")
    after = PythonSources(time.time_ns())
    assert [before.code(str(path), 3) for path in (read, unread)] == ["three()", None]
    assert [after.code(str(path), 3) for path in (read, unread)] == ["two()", "two()"]
    assert before.code(str(read), 3) == "three()"


def test_texts_are_kept_once_and_within_the_limits():
    kept, most = KeptSources(), "é" * 2**19
    assert not kept.admit("large.py", most + "x")
    assert [kept.admit(f"{number}.py", most) for number in (0, 0, 1)] == [True, False, True]
    assert [kept.admit(f"{number}.py", most) for number in range(2, 9)] == [True] * 6 + [False]


def test_each_version_that_was_named_is_recorded_once(start, tmp_path):
    run = start(size=2, path=tmp_path)
    for rank in (run.rank(run.node(), number) for number in range(2)):
        rank.note("source", file="<unused>", label="cell 1", text="password = 1\n")
        for site, text in enumerate(["a()\r\nb()\n", "c()\n"], 2):
            rank.note("source", file=f"<{site}>", label="cell 2", text=text)
            rank.note("frame", frame=site, file=f"<{site}>", label="cell 2", line=1, function="f")
            rank.note("site", site=site, line=site)
    run.wait(2)
    snapshot = Reader(tmp_path).snapshot()
    assert snapshot.table("sources").rows() == [("cell 2", "a()\nb()\n"), ("cell 2", "c()\n")]
    sites = snapshot.table("sites").filter(file="cell 2")
    assert source_text(snapshot, "cell 2", sites.filter(code="a()")) == (["a()", "b()"], ())
    assert source_text(snapshot, "cell 2", sites.filter(code="c()")) == (["c()"], ())
    lines, (gap,) = source_text(snapshot, "cell 2", sites)
    assert (lines, "changed during the run" in gap) == ([], True)


def test_an_old_recording_says_that_it_has_no_text(open_format_1):
    snapshot = open_format_1()._snapshot()
    sites = snapshot.table("sites").filter(pl.col("line") > 0)
    lines, (gap,) = source_text(snapshot, sites["file"][0], sites[:1])
    assert (lines, "does not have this text" in gap) == ([], True)
