"""Answers from summaries and windows agree with the detail, or say how they do not.

The ranks are simulated, so that a recording has several scales within a second or two.
"""

import itertools
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.analysis import timeline
from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.analysis.mpit import settings
from mpiscope.analysis.query import activity, profiles, span_edges
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.analysis.waits import wait_times
from mpiscope.recording import call_bins, chunk_lists
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

simulated = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/simulated.py"))
JOB, ROUNDS = simulated.Job(4, 40, 200_000_000), 76
END_NS = ROUNDS * JOB.round_ns


def record(path, rounds, budget_bytes=2**31, dying_every=None):
    writer = Writer(path, JOB.info, budget_bytes)
    simulated.give(writer, JOB.definitions())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunk_lists, "_SUMMARIZED_ROWS", 10)
        patch.setattr(chunk_lists, "_SEALED_ROWS", 10_000)
        for number, tables in enumerate(rounds, 1):
            simulated.give(writer, tables)
            writer.commit(number * JOB.round_ns)
            if dying_every and number % dying_every == 0:
                earlier = Reader(path).snapshot().manifest
                writer = Writer(path, JOB.info, budget_bytes, writer._lock, earlier)
        writer.close(END_NS)
    return Reader(path).snapshot()


@pytest.fixture(scope="module")
def rounds():
    """Only the last round has the tables of the present, since each replaces the one before."""
    ranks = simulated.Ranks(JOB, range(JOB.size))
    *earlier, last = (ranks.work() for _ in range(ROUNDS))
    return [*({n: t for n, t in each.items() if not TABLES[n].latest} for each in earlier), last]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, rounds):
    snapshot = record(tmp_path_factory.mktemp("whole"), rounds)
    assert {chunk.tier for chunk in snapshot.manifest.tables["totals_summary"]} == {1, 2}
    return snapshot


def spans(count):
    generator = random.Random(3)
    return [sorted(generator.sample(range(END_NS), 2)) for _ in range(count)]


def summed(rows, *key):
    return rows.group_by(key).agg(pl.sum("calls", "total_ns")).sort(key)


@pytest.mark.parametrize("span", [(None, None), (None, 64 * JOB.round_ns), *spans(3)])
def test_sums_over_any_span_are_those_of_its_calls(whole, span):
    run, limits = mpiscope.open(whole.path), {"start_ns": span[0], "end_ns": span[1]}
    calls = run.calls(**limits).with_columns(
        calls="repeats", total_ns=pl.col("end_ns") - pl.col("start_ns")
    )
    profile = run.profile(**limits)
    assert_frame_equal(summed(profile, "rank", "line"), summed(calls, "rank", "line"))
    assert profile["max_ns"].max() == calls["total_ns"].max()
    viewed = profiles.by_site(whole, Selection(None, *span))
    inside = pl.col("end_ns").clip(*span) - pl.col("start_ns").clip(*span)
    clipped = run.calls().with_columns(calls="repeats", total_ns=inside).filter(inside > 0)
    assert_frame_equal(summed(viewed.table, "line"), summed(clipped, "line"))
    matrix = profiles.matrix(whole, Selection(None, *span))
    assert matrix.messages.sum() == calls.filter(function="MPI_Isend").height
    assert viewed.gaps == matrix.gaps == ()


def test_a_view_says_when_it_leaves_the_edges_of_a_span_uncounted(whole, monkeypatch):
    selection = Selection(None, *spans(1)[0])
    exact, _ = profiles.overall(whole, selection)
    monkeypatch.setattr(span_edges, "_VIEWED_RECORDS", 10)
    sums, gaps = profiles.overall(whole, selection)
    assert ["Too many records" in gap for gap in gaps] == [True, True]
    assert 0 < exact["calls"] - sums["calls"] <= 2 * JOB.calls_a_round


def test_every_choice_of_scales_holds_each_call_once(whole):
    sizes = set()
    for span, most_rows in itertools.product(spans(3), (0, 30_000, None)):
        for table in ("totals", "coverage"):
            rows = whole.summary(table, [span], most_rows)
            assert rows["calls"].sum() == ROUNDS * JOB.calls_a_round
        assert rows["mpi_ns"].sum() == whole.table("totals")["total_ns"].sum()
        sizes.add(rows.height)
    assert max(sizes) > 4 * min(sizes)


def draw(snapshot, monkeypatch, summarized, selection=EVERYTHING, end_ns=END_NS):
    for limit in ("FEW_RECORDS", "MOST_RECORDS", "_LAST_RESORT_RECORDS"):
        monkeypatch.setattr(timeline, limit, 0 if summarized else 10**9)
    return timeline.window(snapshot, selection, 0, end_ns, 10)


@pytest.mark.parametrize("selection", [EVERYTHING, Selection(ranks=(1, 3))])
def test_the_timeline_from_summaries_is_that_from_the_stream(whole, monkeypatch, selection):
    exact, brief = (draw(whole, monkeypatch, each, selection) for each in (False, True))
    assert exact.grain_ns is None
    assert 0 < brief.grain_ns <= JOB.round_ns
    assert brief.by_family.sum(axis=2) == pytest.approx(exact.by_family.sum(axis=2))
    assert brief.by_family == pytest.approx(exact.by_family, abs=0.01)


def test_many_ranks_share_lanes_and_one_of_them_never_gets_its_neighbours(tmp_path, monkeypatch):
    simulated.record(tmp_path, simulated.Job(300, 4, 10**9), 2)
    snapshot = Reader(tmp_path).snapshot()
    exact, brief = (draw(snapshot, monkeypatch, each, end_ns=2 * 10**9) for each in (False, True))
    assert brief.ranks_per_lane == 4
    assert brief.by_family.sum(axis=2) == pytest.approx(exact.by_family.sum(axis=2))
    one = draw(snapshot, monkeypatch, True, Selection(ranks=(3,)), 2 * 10**9)
    own_ns = snapshot.table("totals").filter(rank=3)["total_ns"].sum()
    assert one.in_mpi.mean() * 2 * 10**9 == pytest.approx(own_ns)


def test_summaries_outlive_the_detail(whole, rounds, tmp_path, monkeypatch):
    snapshot = record(tmp_path, rounds, budget_bytes=250_000)
    assert snapshot.records()["start_ns"].min() > END_NS / 2
    assert snapshot.table("totals").height < whole.table("totals").height
    assert_frame_equal(mpiscope.open(tmp_path).profile(), mpiscope.open(whole.path).profile())
    window = timeline.window(snapshot, EVERYTHING, 0, END_NS, 10)
    assert (window.gaps, window.holes.height) == ((), 0)
    assert window.by_family == pytest.approx(draw(whole, monkeypatch, False).by_family, abs=0.02)


def test_stack_samples_fit_the_budget_by_getting_coarser(tmp_path):
    commits, rows, budget_bytes = 200, 2000, 600_000
    writer, generator = Writer(tmp_path, JOB.info, budget_bytes), np.random.default_rng(1)
    paths = generator.integers(1, 20, commits * rows)
    samples = pl.DataFrame({"path": paths, "start_ns": np.arange(len(paths)) * 10**7}).with_columns(
        end_ns=pl.col("start_ns") + 10**7, generation=0, rank=0, main=True, samples=1, time_ns=10**7
    )
    empty = pl.DataFrame(schema=TABLES["stack_samples"].columns)
    samples = pl.concat([empty, samples], how="diagonal_relaxed").cast(empty.schema)
    for part in samples.iter_slices(rows):
        writer.append("stack_samples", part)
        writer.commit(part["end_ns"][-1])
    writer.close(samples["end_ns"][-1])
    snapshot = Reader(tmp_path).snapshot()
    chunks = [chunk for listed in snapshot.manifest.tables.values() for chunk in listed]
    assert sum(chunk.bytes for chunk in chunks) <= budget_bytes
    assert snapshot.table("stack_samples").height < samples.height / 2

    def sums(table):
        return table.group_by("path").agg(pl.sum("samples", "time_ns")).sort("path")

    assert_frame_equal(sums(snapshot.summary("stack_samples")), sums(samples))


def test_coarse_samples_give_longer_steps_and_the_same_shares(whole, monkeypatch):
    def shares():
        steps = activity.over_time(whole, EVERYTHING).table
        lengths = steps["end_ns"] - steps["start_ns"]
        return steps.height, (steps["mpi"] * lengths).sum(), (steps["calls_per_s"] * lengths).sum()

    fine = shares()
    monkeypatch.setattr(activity, "_MOST_SAMPLES", 0)
    coarse = shares()
    assert coarse[0] < fine[0] / 4
    spent_ns = whole.table("totals")["total_ns"].sum() / JOB.size
    for each in (fine, coarse):
        assert each[1:] == pytest.approx((spent_ns, ROUNDS * JOB.calls_a_round * 1e9))


def test_the_view_of_waits_names_its_window_and_follows_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(wait_times, "_VIEWED_WHOLE", 5000)
    monkeypatch.setattr(wait_times, "_VIEWED_WINDOW", 2 * 1440)
    writer, ranks = Writer(tmp_path, JOB.info, 2**30), simulated.Ranks(JOB, range(JOB.size))
    reader, step_ns = Reader(tmp_path), JOB.round_ns // JOB.steps_a_round
    simulated.give(writer, JOB.definitions())
    for rounds in (6, 2):
        for _ in range(rounds):
            simulated.give(writer, ranks.work())
            writer.commit(ranks.now_ns)
        viewed = wait_times.waits_for_view(reader.snapshot(), EVERYTHING)
        assert f"from 0.80 to {ranks.now_ns / 1e9:.2f} s" in viewed.gaps[0]
        most, least = (
            mpiscope.open(tmp_path).waits(start_ns=4 * JOB.round_ns + shift)["wait_ns"].sum()
            for shift in (-step_ns, step_ns)
        )
        assert least <= viewed.table["wait_ns"].sum() <= most
    writer.close(ranks.now_ns)


def test_binned_calls_keep_their_keys_apart_and_calls_within_their_rows():
    generator, count = np.random.default_rng(5), 20_000
    start_ns = generator.integers(-(10**6), 10**12, count)
    place = {name: generator.choice([-1, 0, 2**31 - 1], count) for name in ("site", "context")}
    records = simulated.frame(
        "records", (count,), **place, rank=generator.integers(0, 3, count), function=7,
        start_ns=start_ns, end_ns=start_ns + 10 ** generator.integers(0, 13, count),
        repeats=generator.integers(1, 4, count), outside_ns=1,
    )  # fmt: skip
    spent = records.with_columns(calls="repeats", mpi_ns=pl.col("end_ns") - pl.col("start_ns") - 1)
    rows = call_bins.of_records(records, 3)
    facts = [pl.sum("calls", "mpi_ns"), pl.min("start_ns"), pl.max("end_ns")]
    expected = spent.group_by("rank", *place).agg(facts)
    for brief in (rows, call_bins.coarsen(rows, 8)):
        found = brief.group_by("rank", *place).agg(facts)
        assert_frame_equal(found, expected, check_row_order=False)
    assert rows.height < count / 8


def test_a_cvar_has_the_value_that_each_rank_read_last(tmp_path):
    writer = Writer(tmp_path, {}, 2**30)
    for name, value, ranks in [("a", "1", [2, 0, 1]), ("b", "1", [0, 1, 2, 1]), ("a", "2", [1])]:
        rank = np.array(ranks)
        writer.append(
            "cvars", simulated.frame("cvars", rank.shape, rank=rank, name=name, value=value)
        )
        writer.commit(0)
    assert sorted(settings.present_values(Reader(tmp_path).snapshot()).rows()) == [
        ("a", "1", False, [0, 2]),
        ("a", "2", True, [1]),
        ("b", "1", False, [0, 1, 2]),
    ]
    writer.close(0)


def test_a_large_deadlock_is_not_worked_out_anew_until_a_rank_moves(tmp_path):
    job = simulated.Job(320, 2, 10**9)
    writer, ranks = Writer(tmp_path, job.info, 2**31), simulated.Ranks(job, range(job.size))
    simulated.give(writer, job.definitions())
    reader = Reader(tmp_path)

    def hangs_after(rounds, step, **changes):
        for _ in range(rounds):
            tables = step()
            tables["ranks"] = tables["ranks"].with_columns(**changes)
            simulated.give(writer, tables)
            writer.commit(ranks.now_ns)
        return find_hangs(reader.snapshot())

    assert hangs_after(1, ranks.work) == []
    (first,) = hangs_after(5, ranks.hang)
    assert (first.finding.kind, first.finding.certain) == ("deadlock", True)
    assert hangs_after(1, ranks.hang)[0] is first
    (later,) = hangs_after(10, ranks.hang)
    assert "waited 16 s" in later.finding.message
    cut_off = pl.when(rank=7).then(pl.lit("unreachable")).otherwise("state")
    assert "deadlock" not in [h.finding.kind for h in hangs_after(1, ranks.hang, state=cut_off)]
    writer.close(ranks.now_ns)


def test_writers_that_carry_on_from_each_other_summarize_as_one_does(tmp_path, rounds, whole):
    def layout(snapshot, table):
        return [(c.first, c.last, c.rows, c.tier) for c in snapshot.manifest.tables[table]]

    resumed = record(tmp_path, rounds, dying_every=13)
    for table in ("totals", "totals_summary", "activity_summary", "coverage_summary", "records"):
        assert layout(resumed, table) == layout(whole, table)
    assert_frame_equal(resumed.summary("totals"), whole.summary("totals"))
    assert_frame_equal(resumed.records(), whole.records())


@pytest.mark.parametrize("ends", [[0, 0, 0], [-(2**63), 0, 2**63 - 1]])
@pytest.mark.parametrize("starts", [[0, 0, 0], [0, 1, 2**63 - 1], [-(2**63), 0, 2**63 - 1]])
def test_calls_with_senseless_times_are_still_counted(starts, ends):
    same = dict.fromkeys(("rank", "function", "site", "context", "outside_ns"), 0)
    records = pl.DataFrame({"start_ns": starts, "end_ns": ends, "repeats": 1} | same)
    assert call_bins.of_records(records, 1)["calls"].sum() == 3


def test_sums_that_are_added_to_are_those_of_the_whole_run(tmp_path, rounds, monkeypatch):
    monkeypatch.setattr("mpiscope.recording.snapshot._MANY_SUMS", 0)
    writer, reader, snapshots = Writer(tmp_path, {}, 2**30), Reader(tmp_path), []
    for number, tables in enumerate(rounds[:24]):
        writer.append("totals", tables["totals"])
        writer.commit(0)
        snapshots += [(number, reader.snapshot())] if number % 3 else []
    for number, snapshot in [*snapshots, snapshots[4], snapshots[-1]]:
        given = pl.concat(tables["totals"] for tables in rounds[: number + 1])
        expected = given.group_by("rank", "site").agg(pl.sum("calls"), pl.max("max_ns", "last_ns"))
        found = snapshot.sums("totals").select(expected.columns)
        assert_frame_equal(found, expected, check_row_order=False)
    writer.close(0)
