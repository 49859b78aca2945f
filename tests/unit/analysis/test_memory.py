"""`memory()`, what views get of it, and steady growth, on made-up samples."""

import numpy as np
import polars as pl
import pytest

import mpiscope
from mpiscope.analysis.advice.memory_growth import memory_growth
from mpiscope.analysis.query.memory import memory_use
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

MIB = 2**20


def samples(seconds, curves, calling=True, shared=lambda t: 20, idle=lambda t: 0 * t, every_s=0.35):
    """Each curve gives a rank's own MiB by working time. All share a limit of 4 GiB."""
    t = np.arange(0, seconds, every_s)
    own = [curve(t - idle(t)) + 0 * t for curve in curves]
    frames = []
    for rank, size in enumerate(own):
        columns = dict.fromkeys(("start_ns", "end_ns"), t * 1e9) | {"idle_ns": idle(t) * 1e9}
        columns |= dict.fromkeys(("rss_bytes", "peak_bytes"), (size + shared(t)) * MIB)
        columns |= {"anonymous_bytes": size * MIB, "used_bytes": sum(own) * MIB}
        columns |= {"calls": t * 100 * calling, "limit_bytes": 4096 * MIB, "cgroup": "/job"}
        frames.append(pl.DataFrame(columns | {"generation": 0, "rank": rank}))
    return pl.concat(frames).cast(TABLES["memory"].columns).sort("end_ns")


def record(path, rows, live=False, commits=1, budget_bytes=2**24, regions=()):
    size, now_ns = rows["rank"].n_unique(), rows["end_ns"].max()
    writer = Writer(path, {"size": size}, budget_bytes)
    rank = {"generation": 0, "host": "n1", "seen_ns": now_ns}
    rank["state"] = "computing" if live else "finished"
    ranks = [rank | {"rank": number} for number in range(size)]
    writer.replace("ranks", pl.from_dicts(ranks, TABLES["ranks"].columns))
    writer.append("regions", pl.DataFrame(list(regions), TABLES["regions"].columns))
    for part in rows.iter_slices(-(-rows.height // commits)):
        writer.append("memory", part)
        writer.commit(part["end_ns"].max())
    if not live:
        writer.close(now_ns)
    return writer


def findings(path, rows, **options):
    writer = record(path, rows, **options)
    found = memory_growth(Reader(path).snapshot())
    writer.close(0)
    return found


def noise(t):
    return np.random.default_rng(1).uniform(0, 30, len(t))


def test_growth_has_its_ranks_its_rate_and_the_time_that_is_left(tmp_path):
    rows = samples(100.1, [lambda t: 100 + 4 * t, lambda t: 96, lambda t: 100 + 2 * t], every_s=0.5)
    (finding,) = findings(tmp_path, rows, live=True)
    assert (finding.kind, finding.ranks, finding.severity) == ("memory_growth", (0, 2), "warning")
    assert "ranks 0 and 2 has grown steadily, by up to 4 MiB a second each." in finding.message
    # 3,200 MiB are left, for 6 MiB a second.
    assert "limit of 4 GiB on n1 will be used up in about 9 minutes." in finding.message


@pytest.mark.parametrize(
    ("seconds", "curve", "options"),
    [
        pytest.param(8, lambda t: 50 + 20 * t, {}, id="short"),
        pytest.param(60, lambda t: 50 + 4 * t + noise(t), {}, id="noisy"),
        pytest.param(100, lambda t: 50 + 40 * (t // 5), {}, id="in steps"),
        pytest.param(100, lambda t: 50 + 4 * t + 20 * (t % 2), {}, id="under a sawtooth"),
        pytest.param(600, lambda t: 50 + 4 * (t - 450).clip(0), {}, id="late"),
        pytest.param(9, lambda t: (50 + 20 * t) * (t < 8), {}, id="freed at exit"),
        pytest.param(40, lambda t: 50 + 4 * t, {"calling": False}, id="without calls"),
        pytest.param(
            300, lambda t: 50 + 20 * t, {"idle": lambda t: (t - 10).clip(0)}, id="in a past cell"
        ),
    ],
)
def test_steady_growth_is_found(tmp_path, seconds, curve, options):
    (finding,) = findings(tmp_path, samples(seconds, [curve], **options))
    assert "rank 0 grew steadily" in finding.message
    assert "would have lasted about" in finding.message


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("seconds", "curve", "options"),
    [
        pytest.param(0.1, lambda t: 50, {}, id="one sample"),
        pytest.param(4, lambda t: 50 + 100 * t, {}, id="too short"),
        pytest.param(15, lambda t: 50 + 30 * t, {"calling": False}, id="imports"),
        pytest.param(30, lambda t: 50 + 50 * t.clip(0, 15), {}, id="start-up"),
        pytest.param(60, lambda t: 50 + 500 * (t - 30).clip(0, 3), {}, id="one allocation"),
        pytest.param(60, lambda t: 50 + 0.01 * t + 900 * (t > 40), {}, id="one on a slight slope"),
        pytest.param(60, lambda t: 900 - 800 * np.exp(-t / 8), {}, id="a cache that fills"),
        pytest.param(60, lambda t: 50, {"shared": lambda t: 20 + 5 * t}, id="the rings"),
        pytest.param(600, lambda t: 9000 + t / 5, {}, id="slight"),
    ],
)
def test_other_changes_are_no_growth(tmp_path, seconds, curve, options, live):
    assert findings(tmp_path, samples(seconds, [curve], **options), live=live) == []


def test_a_sawtooth_of_any_period_is_no_growth(tmp_path):
    periods = np.geomspace(0.5, 300, 60)
    curves = [lambda t, period=period: 50 + 900 * (t / period % 1) for period in periods]
    assert findings(tmp_path, samples(400, curves)) == []


def test_the_table_takes_the_usual_limits(tmp_path):
    run = {"generation": 0, "rank": 1, "name": "step"}
    regions = [
        run | {"index": index, "start_ns": start_s * 10**9, "end_ns": end_s * 10**9}
        for index, (start_s, end_s) in enumerate([(1, 3), (6, 7)])
    ]
    record(tmp_path, samples(9, [lambda t: t, lambda t: 100 + t], every_s=1), regions=regions)
    recording = mpiscope.open(tmp_path)

    def sizes(**limits):
        return (recording.memory(**limits)["rss_bytes"] // MIB - 20).to_list()

    assert recording.memory().row(-1) == (0, 1, 8 * 10**9, 128 * MIB)
    assert sizes(start_ns=2e9, end_ns=4e9) == [2, 3, 102, 103]
    assert sizes(region="step") == [101, 102, 106]
    assert sizes(region=("step", 1)) == [106]
    assert sizes(region="step", ranks=0) == []
    with pytest.warns(mpiscope.IncompleteWarning, match="No sample of the memory of rank 0 lies"):
        assert sizes(ranks=0, start_ns=2.1e9, end_ns=2.9e9) == []


def test_a_day_fits_a_small_budget_and_keeps_its_peak_and_its_growth(tmp_path):
    def spike(t):
        return 50 + noise(t) + 3000 * (t == 1000)

    rows = samples(86_400, [spike, lambda t: 50 + t / 100 + noise(t)], every_s=1)
    record(tmp_path, rows, commits=130, budget_bytes=2**20)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2**20
    with pytest.warns(mpiscope.IncompleteWarning, match="only as its highest value"):
        assert mpiscope.open(tmp_path).memory()["rss_bytes"].max() == rows["rss_bytes"].max()
    snapshot = Reader(tmp_path).snapshot()
    series, ranks, gaps = memory_use(snapshot, EVERYTHING, points=50)
    assert series.height <= 100
    assert series["rss_bytes"].max() == rows["rss_bytes"].max()
    peaks = [rows.filter(rank=rank)["rss_bytes"].max() for rank in (0, 1)]
    found = ranks.select("host", "peak_bytes", "limit_bytes", "cgroup").rows()
    assert (found, gaps) == ([("n1", peak, 4096 * MIB, "/job") for peak in peaks], ())
    assert [finding.ranks for finding in memory_growth(snapshot)] == [(1,)]


def test_an_old_recording_says_that_it_has_no_samples(open_format_1):
    recording = open_format_1()
    with pytest.warns(mpiscope.IncompleteWarning, match="has no samples of memory"):
        assert recording.memory().is_empty()
    series, ranks, gaps = memory_use(recording._snapshot(), EVERYTHING)
    assert (series.height, ranks.height) == (0, 0)
    assert "The recording has no samples of memory." in gaps
