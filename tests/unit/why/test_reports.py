"""The user's line, the verdict, the words, and the merging of several nodes' outputs."""

import msgspec
import pytest

from mpiscope import Error
from mpiscope.cli.why import why
from mpiscope.protocol.batch import Frame
from mpiscope.why.look import compare
from mpiscope.why.reader import RawThread, Reading
from mpiscope.why.report import Rank, Report, Thread, Verdict
from mpiscope.why.text import report_text
from mpiscope.why.unwind import Unwound

OTHER_PYTHON = "/opt/lib/python3.9"
NOWHERE = Unwound("", 0, 0)


def rank(number, call, line, moved=False, file="/home/app.py"):
    place = Frame("<module>", file, line)
    return Rank(number, "node", 9, moved, [Thread(9, True, "running", [place], call, place)])


def report(*ranks, size=None, job="job"):
    return Report(job, "python app.py", size or len(ranks), list(ranks))


def reading(*stacks, native=(NOWHERE,)):
    """Of the process 1, whose main thread comes first."""
    return Reading([RawThread(tid, "S", list(native), each) for tid, each in enumerate(stacks, 1)])


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (["/home/app.py", f"{OTHER_PYTHON}/site-packages/mpi4py/util/pkl5.py"], 0),
        (["<frozen runpy>", "/src/mpi4py/run.py", "/home/app.py", f"{OTHER_PYTHON}/queue.py"], 2),
        ([f"{OTHER_PYTHON}/site-packages/solver/main.py", f"{OTHER_PYTHON}/queue.py"], 0),
    ],
)
def test_the_users_line_is_not_one_of_mpi4py_nor_of_any_standard_library(files, wanted):
    look = reading([("f", file, 3) for file in files])
    assert compare(0, 1, look, look).threads[0].place.file == files[wanted]


def test_only_the_main_thread_moves_a_rank_that_is_outside_mpi():
    here, there = [("f", "/home/app.py", 3)], [("f", "/home/app.py", 4)]
    assert compare(0, 1, reading(here, here), reading(here, there)).moved is False
    assert compare(0, 1, reading(here, here), reading(there, here)).moved is True
    assert compare(0, 1, reading(here), Reading(problem="It has ended.")).moved is None


def test_a_rank_that_did_not_pause_is_not_said_to_be_outside_mpi():
    look = reading([("f", "/home/app.py", 3)], native=())
    seen = report(compare(0, 1, look, look))
    assert seen.verdict == Verdict.INCOMPLETE
    assert "Rank 0 is unresponsive at app.py:3, probably blocked in" in report_text(seen)


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        (report(rank(0, "recv", 8), rank(1, "recv", 8)), Verdict.PROBABLY_STUCK),
        (report(rank(0, "Barrier", 8), rank(1, "Barrier", 8)), Verdict.SAME_CALL),
        (report(rank(0, "recv", 8), rank(1, None, 5)), Verdict.OUTSIDE_MPI),
        (report(rank(0, "recv", 8), rank(1, None, 5, moved=True)), Verdict.MOVING),
        (report(rank(0, "recv", 8), size=2), Verdict.INCOMPLETE),
        (report(rank(0, "recv", 8), Rank(1, "node", 9, None, [], "Ended.")), Verdict.INCOMPLETE),
    ],
)
def test_only_a_whole_job_that_waits_in_mpi_is_called_probably_stuck(seen, verdict):
    assert seen.verdict == verdict
    assert ("stuck" in report_text(seen)) == (verdict == Verdict.PROBABLY_STUCK)


def test_what_was_not_seen_is_said():
    text = report_text(report(rank(0, "recv", 8), Rank(1, "n", 9, None, [], "Ended."), size=4))
    assert "Not seen: ranks 2 and 3 of 4, on other nodes or ended.\nRank 1: Ended." in text


def test_a_name_cannot_command_the_terminal():
    text = report_text(report(rank(0, "recv", 8, file="/home/\x1b[2J\n.py")))
    assert "at \ufffd[2J .py:8" in text
    assert "\x1b" not in text


def save(path, *reports):
    path.write_bytes(msgspec.json.Encoder().encode_lines(reports))
    return str(path)


def test_the_outputs_of_nodes_are_merged_job_by_job(tmp_path, capsys):
    first = report(rank(0, "Barrier", 9), rank(1, "Barrier", 9), size=4)
    second = report(rank(2, "recv", 8), rank(3, "Barrier", 9), size=4)
    other = report(rank(0, "Send", 1), job="other")
    why([save(tmp_path / "a", first, other), save(tmp_path / "b", second), save(tmp_path / "c")])
    merged, apart = capsys.readouterr().out.split("\n\nJob: ")
    assert "Ranks 0, 1 and 3 wait in `Barrier` at app.py:9; rank 2 in `recv` at app.py:8." in merged
    assert "probably stuck" in merged
    assert "Rank 0 waits in `Send` at app.py:1." in apart


@pytest.mark.parametrize(
    ("words", "every", "message"),
    [
        (["good", "good"], False, "Rank 0 of the job 'job' is in these files twice"),
        (["empty"], False, "hold no job"),
        (["bad"], False, "'bad' holds no stacks"),
        (["12x"], False, "'12x' cannot be read.*Give one PID"),
        (["12"], True, "--all finds the jobs itself"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, words, every, message):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "good", report(rank(0, "recv", 8)))
    save(tmp_path / "empty")
    (tmp_path / "bad").write_text('{"job": 1}')
    with pytest.raises(Error, match=message):
        why(words, every)
