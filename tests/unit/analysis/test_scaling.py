"""Scaling studies of jobs whose times are written out in ms."""

import contextlib
import json
import shutil

import pytest
from typer.testing import CliRunner

import mpiscope
from mpiscope.cli.main import app

from .jobs import Job
from .sampled_jobs import SampledJob, own
from .timed_jobs import MS

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")
WRITE = "write('[bold]<b>')"


def amdahl(size, sampling=True):
    """The ranks share 800 ms of work, and rank 0 then writes for 200. Lines move with the size."""
    job = SampledJob(size, sampling)
    solve = (own("solve", 5 + size, "solve()"),), 800 // size
    write = (own("write", 15 + size, WRITE),), 200
    job.step([solve, write], *[[solve]] * (size - 1), barrier=0)
    return job.ended()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    made = {"one": amdahl(1), "two": amdahl(2), "four": amdahl(4), "unsampled": amdahl(1, False)}
    with contextlib.ExitStack() as stack:
        return {
            name: shutil.copytree(stack.enter_context(job).path, folder / name)
            for name, job in (made | {"empty": Job(0).snapshot(live=False)}).items()
        }


def report(*words):
    return CliRunner().invoke(app, ["report", *map(str, words)], catch_exceptions=False).stdout


def test_strong_scaling_is_measured_against_the_fewest_ranks(runs):
    table = mpiscope.scaling([runs["four"], mpiscope.open(runs["one"]), str(runs["two"])])
    efficiency = mpiscope.open(runs["one"]).efficiency()
    assert table.columns == [*efficiency.columns, "speedup", "computation", "global", "path"]
    assert table["path"].to_list() == [str(runs[name]) for name in ("one", "two", "four")]
    assert table["speedup"].to_list() == pytest.approx([1, 10 / 6, 10 / 4])
    assert table["computation"].to_list() == pytest.approx([1, 1, 1])
    assert table["global"].to_list() == pytest.approx([1, 10 / 12, 10 / 16])


def test_weak_scaling_expects_the_work_to_grow_with_the_ranks(runs):
    last = mpiscope.scaling([runs["two"], runs["four"]], weak=True).row(-1, named=True)
    assert (last["speedup"], last["computation"], last["global"]) == pytest.approx((3, 2, 5 / 4))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda runs: str(runs["one"]), "takes a list of recordings"),
        (lambda runs: mpiscope.open(runs["one"]), "takes a list of recordings"),
        (lambda runs: [1, 2], "takes a list of recordings"),
        (lambda runs: [runs["one"]], "needs two or more recordings, and got 1"),
        (lambda runs: [runs["two"], runs["two"]], "All these recordings have 2 ranks"),
        (lambda runs: [runs["one"], runs["empty"]], "empty has no runtime to compare"),
        (lambda runs: [runs["one"], runs["one"].with_name("missing")], "missing"),
    ],
)
def test_bad_input_is_explained(runs, given, message):
    with pytest.raises(mpiscope.Error, match=message):
        mpiscope.scaling(given(runs))


def test_the_report_names_the_serial_line_and_the_wait_for_it(runs):
    study = json.loads(report(runs["one"], runs["two"], runs["four"], "--json"))
    assert [(run["ranks"], run["start_up_ns"] / MS) for run in study["runs"]] == [
        (1, 100),
        (2, 100),
        (4, 100),
    ]
    assert [
        (
            line["line"],
            line["mpi_function"],
            [ns / MS for ns in (*line["times_ns"], line["lost_ns"])],
        )
        for line in study["lines"]
    ] == [(30, "MPI_Barrier", [0, 200, 200, 200]), (19, None, [200, 200, 200, 150])]
    assert (study["scaling"], study["incomplete"]) == ("strong", [])
    weak = json.loads(report(runs["one"], runs["four"], "--json", "--weak"))
    assert [line["mpi_function"] for line in weak["lines"]] == ["MPI_Barrier"]


def test_a_line_that_only_the_largest_run_has_took_no_time_in_the_others(runs):
    job = SampledJob(2)
    job.step(*[[((own("split", 1),), 300), ((own("solve", 7, "solve()"),), 400)]] * 2, barrier=0)
    with job.ended() as snapshot:
        [line] = json.loads(report(runs["one"], snapshot.path, "--json"))["lines"]
    assert (line["function"], line["times_ns"]) == ("split", [0, 300 * MS])


def test_if_a_run_lacks_samples_computing_is_compared_as_a_whole(runs):
    study = json.loads(report(runs["unsampled"], runs["four"], "--json"))
    [computing] = [line for line in study["lines"] if line["mpi_function"] is None]
    assert (computing["line"], computing["times_ns"]) == (None, [1000 * MS, 400 * MS])
    assert study["incomplete"][0].startswith(f"{runs['unsampled']}: The recording has no samples")


def test_the_text_and_the_page_show_the_same_and_keep_code_as_text(runs, tmp_path):
    study = runs["one"], runs["four"], runs["four"]
    report(*study, "--html", tmp_path / "study.html")
    text, page = report(*study), (tmp_path / "study.html").read_text()
    for words in ("Strong scaling from 1 to 4 ranks", "4 (2)", "2.50", "app.py, line 19"):
        assert (words in text, words in page) == (True, True)
    assert (WRITE in text, "[bold]<b>" in page, "[bold]&lt;b&gt;" in page) == (True, False, True)


def test_options_that_do_not_fit_the_number_of_recordings_are_refused(runs):
    with pytest.raises(mpiscope.Error, match="--weak is for a scaling study"):
        report(runs["one"], "--weak")
    with pytest.raises(mpiscope.Error, match="--against compares one recording"):
        report(runs["one"], runs["two"], "--against", runs["four"])
