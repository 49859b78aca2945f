"""Source, the flame graph, the Timeline's lines and the summary, on a job whose times are known."""

import json
import re

import pytest

from mpiscope.analysis.compute.call_tree import CallTree
from mpiscope.analysis.finding import Site
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.analysis.report import build_report
from mpiscope.analysis.savings import savings
from mpiscope.cli.report_text import print_report
from mpiscope.dashboard.page.report import report_page
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.widgets.focus import Focus, Pick

from ..analysis.jobs import FILE, collective
from ..analysis.sampled_jobs import CHEMISTRY, SOLVE, SampledJob, installed, native, own
from ..analysis.timed_jobs import MS, READY

GSUM = (own("<module>", 22), own("gsum", 30))
DOT = (*SOLVE, installed("numpy", "dot"), native("openblas", "dgemm"))
TEXT = {20: "<module>_20()", 21: "<module>_21()", 22: "<module>_22()", 5: "solve_5()"}
TEXT |= {9: "chemistry_9()", 30: "gsum_30()", 1: "# <script>"}


def uneven(length=100, **options):
    """Three steps. All ranks solve for 100 ms, and rank 2 then has 400 ms of chemistry."""
    job = SampledJob(3, **options)
    for _ in range(3):
        job.step([(DOT, 100)], [(DOT, 100)], [(DOT, 100), (CHEMISTRY, 400)])
    job.site(GSUM)
    text = "\n".join(TEXT.get(line, "") for line in range(1, length + 1))
    job[0].add("sources", file=FILE, text=f"{text}\n")
    return job


@pytest.fixture(scope="module")
def snapshot():
    with uneven().ended() as ended:
        yield ended


def times_ms(table, *columns):
    return {
        row["line"]: tuple(round(row[name] / MS) for name in columns) for row in table.to_dicts()
    }


def test_a_line_has_the_mean_rank_s_time_and_a_caller_that_of_its_callees(snapshot, draw):
    shown = draw(snapshot.path, "source")
    [listing] = shown.result.listings
    parts = times_ms(listing.times, "compute_ns", "mpi_ns", "wait_ns", "own_ns")
    assert {line: parts[line] for line in (5, 9, 30, 20, 21, 22)} == {
        5: (300, 0, 0, 300),
        9: (400, 0, 0, 400),
        30: (0, 30, 800, 830),
        20: (300, 0, 0, 0),
        21: (400, 0, 0, 0),
        22: (0, 30, 800, 0),
    }
    assert times_ms(listing.times, "least_ns", "most_ns")[30] == (30, 1230)
    assert shown.result.lines["line"][:3].to_list() == [30, 9, 5]
    assert "9 chemistry_9() 400 ms seen on rank 2 only" in shown.text
    assert "solve_5() \u2192 dgemm" in shown.text
    assert "# <script>" in shown.text
    assert "<script>" not in shown.markup


def test_chosen_ranks_limit_the_lines_and_few_samples_are_marked(snapshot, draw):
    shown = draw(snapshot.path, "source", Selection(end_ns=(READY + 510) * MS), Focus(ranks=(0,)))
    assert 9 not in shown.result.lines["line"]
    assert "dgemm \u2248 100 ms" in shown.text
    assert "MPI_Barrier 410 ms" in shown.text


def test_a_long_file_keeps_the_lines_around_its_costly_and_chosen_ones(draw):
    with uneven(length=1000).ended() as ended:
        shown = draw(ended.path, "source", focus=Focus(lines=(Site(FILE, 700),)))
    assert set(shown.result.listings[0].text) >= {5, 9, 30, 696, 704}
    assert not set(shown.result.listings[0].text) & {40, 695, 705}
    assert "of 1,000 lines" in shown.text


def test_a_recording_without_text_or_samples_has_its_calls_and_says_so(released, draw):
    shown = draw(released.path, "source")
    assert "request.Test()" in shown.text
    assert "The recording does not have this text" in shown.text
    assert "has no samples" in " ".join(shown.result.gaps)


def by_name(boxes):
    def name(node):
        return node.frame.line or node.frame.function or node.kind

    return {tuple(map(name, box.branch)): box for box in boxes}


def test_the_flame_graph_has_each_path_with_its_time(snapshot):
    boxes = by_name(CallTree(snapshot, EVERYTHING).mean([0, 1, 2]))
    times = {branch: round(box.time_ns / MS) for branch, box in boxes.items()}
    assert times[20, 5, "dot", "dgemm"] == times[(20,)] == 300
    assert (times[22, 30, "MPI_Barrier"], times[22, 30, "MPI_Barrier", "wait"]) == (830, 800)
    assert times[()] == sum(ms for branch, ms in times.items() if len(branch) == 1)
    first, second = boxes[(20,)], boxes[(21,)]
    assert second.left == pytest.approx(first.left + first.width)
    assert second.width == pytest.approx(400 / times[()])


def test_a_zoomed_box_fills_the_width_below_its_callers(snapshot):
    tree = CallTree(snapshot, EVERYTHING)
    boxes = by_name(tree.mean([2], by_name(tree.mean([2]))[21, 9].branch))
    assert {branch: box.width for branch, box in boxes.items()} == {(): 1, (21,): 1, (21, 9): 1}
    assert boxes[21, 9].time_ns == 1200 * MS


def test_the_difference_has_what_a_rank_lacks_too(snapshot, draw):
    shown = draw(snapshot.path, "flame")
    boxes = by_name(shown.result.difference)
    pairs = {branch: (box.time_ns / MS, box.usual_ns / MS) for branch, box in boxes.items()}
    assert pairs[21, 9] == (1200, 0)
    assert pairs[20, 5] == (300, 300)
    assert pairs[22, 30, "MPI_Barrier", "wait"] == (0, 1200)
    assert "Rank 2 against the median" in shown.text
    assert "chemistry (app.py, line 9) \u00b7 +1.2 s" in shown.text
    other = by_name(draw(snapshot.path, "flame", focus=Focus(ranks=(0,))).result.difference)
    assert (other[21, 9].time_ns, other[21, 9].usual_ns) == (0, 600 * MS)


def test_a_call_that_has_not_returned_has_its_time_so_far(draw):
    job = SampledJob(2)
    job.step([(SOLVE, 890)], [(SOLVE, 890)])
    job[0].blocks_in(collective(line=50), since_s=1)
    with job.ended(4000, live=True) as ended:
        source, flame = (
            draw(ended.path, name, focus=Focus(ranks=(0,))) for name in ("source", "flame")
        )
        [saving], _ = savings(ended, Selection(ranks=[0]))
    assert times_ms(source.result.lines, "mpi_ns", "wait_ns")[50] == (3000, 0)
    assert "MPI_Barrier, not yet returned \u00b7 3 s" in flame.text
    assert saving.share == pytest.approx(890 / 4000, abs=0.01)


def test_other_threads_are_apart_from_the_rank_s_own_time():
    job = uneven()
    job.sampled(0, (own("work", 3),), READY, READY + 600, main=False)
    with job.ended() as ended:
        boxes = by_name(CallTree(ended, EVERYTHING).mean([0]))
    assert boxes["threads", 3].time_ns == 600 * MS


def test_the_timeline_has_the_lines_between_calls_and_the_critical_path(snapshot, draw):
    shown = draw(snapshot.path, "timeline")
    lines, path = shown.result.lines.sort("start_ns"), shown.result.path
    assert lines.filter(rank=2)["line"].to_list() == [5, 9] * 3
    assert lines.filter(rank=0)["line"].to_list() == [5] * 3
    start_ns, end_ns = lines.filter(line=9)["start_ns", "end_ns"].row(0)
    assert (start_ns / MS - READY, end_ns / MS - READY) == pytest.approx((100, 500), abs=3)
    on_path = path.filter(rank=2)
    assert (on_path["end_ns"] - on_path["start_ns"]).sum() >= 1500 * MS
    assert "Sampled between calls: chemistry (app.py, line 9) solve (app.py, line 5)" in shown.text


def test_a_gap_shorter_than_a_sample_has_no_line(draw):
    job = SampledJob(1)
    job.sampled(0, SOLVE, READY, READY + 30)
    for start in (5, 10):
        job.call(0, "Barrier", READY + start, READY + start + 3)
    with job.ended(READY + 30) as ended:
        view = VIEWS["timeline"]
        lines = view.compute(ended, EVERYTHING, ((READY * MS, (READY + 30) * MS), (), False)).lines
    assert lines["start_ns", "end_ns"].rows() == [((READY + 13) * MS, (READY + 30) * MS)]


def test_overview_opens_with_what_would_save_most_and_links_it_to_source(snapshot, draw):
    shown = draw(snapshot.path, "overview", focus=Focus(clickable=True))
    assert re.match(
        r"What would save most time on all ranks \d+% Sharing out the work of chemistry "
        r"\(app.py, line 9\) evenly would save up to 800 ms: rank 2 computes for longer",
        shown.text,
    )
    assert "46% parallel efficiency 47% load balance" in shown.text
    assert "because some ranks have more work than others" in shown.text
    assert (
        "&quot;lines&quot;:[[&quot;app.py&quot;,9]],&quot;view&quot;:&quot;source" in shown.markup
    )


def test_a_link_to_a_line_that_is_chosen_keeps_it_and_source_follows_it():
    focus = Focus(lines=(Site("other.py", 3),))
    assert focus.with_pick(Pick(lines=focus.lines, view="source"), 1) == focus
    view = VIEWS["source"](PageActions())
    view.focus = focus
    assert view.settings()[0] == "other.py"


def test_the_report_s_links_lead_to_its_own_lines(snapshot):
    page = report_page(snapshot, None, iter)
    targets = set(re.findall(r'href="#(line-[\w-]+)"', page))
    assert {target.rpartition("-")[2] for target in targets} >= {"5", "9", "30"}
    assert targets <= set(re.findall(r'id="([\w-]+)"', page))


def test_the_text_and_json_reports_open_with_the_same_answer(snapshot, capsys):
    report = json.loads(json.dumps(build_report(snapshot)))
    assert [(each["kind"], each["site"]["line"]) for each in report["savings"]] == [
        ("imbalance", 9),
        ("line", 9),
        ("line", 5),
    ]
    assert report["efficiency"]["load_balance"] == pytest.approx(700 / 1500)
    print_report(report)
    headings = re.findall(r"\n\n(.+)", capsys.readouterr().out)
    assert headings[:4] == ["Efficiency", "Memory", "What would save most time", "Findings"]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (0, "ended with exit status 0"),
        (-9, "was ended by SIGKILL"),
        (3, "ended with exit status 3"),
    ],
)
def test_a_report_says_how_the_job_ended(status, words):
    with uneven(exit_status=status).ended() as ended:
        assert build_report(ended)["ending"].startswith(f"The job {words}.")


def test_a_report_says_that_the_job_was_stopped():
    with uneven(exit_status=1, stopped=True).ended() as ended:
        assert build_report(ended)["ending"].startswith("The job was told to stop, and ended")


def test_a_report_names_all_ranks_that_raised_the_same_error():
    job = uneven(exit_status=1)
    for rank in (0, 2):
        job[rank].raised(f"Exception: Other MPI error, error stack:\nnewcomm=0x{rank}", 5)
    with job.ended() as ended:
        assert "Ranks 0 and 2 raised Exception: Other MPI error." in build_report(ended)["ending"]


def test_a_report_lists_the_regions(released, capsys):
    print_report(build_report(released._snapshot()))
    assert re.search(r"\nRegions\n.*\n.*\n(.*\n)*step +80 ", capsys.readouterr().out)
