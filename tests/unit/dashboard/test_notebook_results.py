"""What a notebook shows of results, and the methods of a recording that go with it."""

import copy
import html
import pickle
import re
import warnings
from dataclasses import replace

import polars as pl
import pytest

import mpiscope
from mpiscope.analysis.finding import Finding, Findings, PathFrame, Site

HOSTILE = "<img src=x> $x$"
FINDING = Finding(
    "type_mismatch", True, (0, 1), (1,), (Site(HOSTILE, 3),), 2 * 10**9,
    f"Wrong {HOSTILE}\n  stack {HOSTILE}", "error", ((PathFrame(HOSTILE, "a.py", 7),),),
)  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")


def text(thing):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", thing._repr_html_())).split())


def test_a_finding_shows_its_facts_and_keeps_text_as_text():
    assert text(FINDING) == (
        "Type mismatch · error, certain · ranks 0 and 1 · caused by rank 1 · 2 s into the run "
        f"Wrong {HOSTILE} stack {HOSTILE} Lines: {HOSTILE}, line 3 "
        f"Call paths, outermost first {HOSTILE} at a.py, line 7"
    )
    assert "warning, not certain" in text(replace(FINDING, certain=False, severity="warning"))


def test_the_findings_are_a_list_that_shows_what_it_now_holds(released):
    found = released.diagnose()
    plain = list(found)
    assert isinstance(found, list)
    assert (found, repr(found)) == (plain, repr(plain))
    assert pickle.loads(pickle.dumps(found)) == copy.deepcopy(found) == plain
    assert "Deadlock · warning, not certain" in text(found)
    found.clear()
    assert text(found).endswith("There are no findings.")
    found.append("a note")
    assert found._repr_html_() is None


def test_the_findings_say_what_they_lack():
    shown = text(Findings([FINDING] * 51, ["Some calls were not checked."]))
    assert shown.startswith("Incomplete. Some calls were not checked.")
    assert shown.count("Type mismatch") == 50
    assert shown.endswith("Showing 50 of 51 findings.")


def test_a_comparison_shows_its_lines_and_its_gaps(released):
    compared = mpiscope.compare(released, released)
    shown = text(compared)
    assert shown.startswith("Incomplete. Before:")
    assert "(0 ns) in all lines" in shown
    assert "halo.Barrier()" in shown
    lines = compared.lines.head(1).with_columns(code=pl.lit(HOSTILE), change_ns=5_000_000)
    assert re.search(rf"{re.escape(HOSTILE)} .* \+5 ms", text(replace(compared, lines=lines)))


@pytest.mark.parametrize("name", ["pvars", "events"])
def test_samples_and_events_are_limited_by_rank_span_and_region(released, name):
    ask = getattr(released, name)
    every = ask()
    times = every["time_ns"].unique().sort()
    start_ns, end_ns = times[len(times) // 4], times[len(times) // 2]
    within = pl.col("time_ns").is_between(start_ns, end_ns, closed="left")
    assert 0 < every.filter(within, rank=1).height < every.height
    assert ask(ranks=1, start_ns=start_ns, end_ns=end_ns).equals(every.filter(within, rank=1))

    for region, runs in (("step", range(80)), (("step", 40), [40])):
        spans = released.regions().filter(pl.col("index").is_in(runs), name="step").to_dicts()
        inside = [
            row
            for row in every.to_dicts()
            if any(
                span["rank"] == row["rank"] and span["start_ns"] <= row["time_ns"] < span["end_ns"]
                for span in spans
            )
        ]
        assert inside or region != "step"
        assert ask(region=region).to_dicts() == inside
    with pytest.raises(mpiscope.Error, match="no region 'stop'"):
        ask(region="stop")


def test_drops_are_those_that_touch_the_selection_and_only_those_warn(released):
    every = released.drops()
    assert released.drops(ranks=0).equals(every.filter(rank=0))
    first_ns = every["start_ns"].min()
    assert released.drops(end_ns=first_ns).is_empty()
    assert released.drops(end_ns=first_ns + 1).equals(every.filter(start_ns=first_ns))
    with pytest.warns(mpiscope.IncompleteWarning, match="barrier_missed"):
        released.events(region="step")
    with warnings.catch_warnings(action="error"):
        released.events(end_ns=first_ns)


@pytest.mark.parametrize(
    ("name", "limits", "message"),
    [
        ("time", {}, "no view named 'time'"),
        ("waits", {"region": "stop"}, "Did you mean 'step'"),
        ("waits", {"region": ("step", 1)}, "Give the region's name alone"),
        ("waits", {"region": "step", "end_ns": 5}, "Give the region's name alone"),
        ("waits", {"end_ns": 0}, "The span is empty"),
        ("waits", {"ranks": 2}, "ranks 0 to 1"),
    ],
)
def test_a_live_view_refuses_what_it_cannot_show(released, name, limits, message):
    with pytest.raises(mpiscope.Error, match=message):
        released.view(name, live=True, **limits)
