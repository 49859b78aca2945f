"""speedscope's files, read by the rules of its importer."""

import json
from collections import Counter

import polars as pl
import pytest

pytestmark = [pytest.mark.any_mpi, pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")]


def read(path):
    """By the name of the profile, the weight of each stack of names."""
    document = json.loads(path.read_bytes())
    assert document["$schema"] == "https://www.speedscope.app/file-format-schema.json"
    frames, types = document["shared"]["frames"], {"name": str, "file": str, "line": int}
    assert all(type(value) is types[key] for frame in frames for key, value in frame.items())
    profiles = {}
    for profile in document["profiles"]:
        assert profile["type"] == "sampled"
        assert profile["unit"] == ("none" if profile["name"] == "Incomplete" else "nanoseconds")
        assert profile["endValue"] - profile["startValue"] == sum(profile["weights"])
        profiles[profile["name"]] = weights = Counter()
        for stack, weight in zip(profile["samples"], profile["weights"], strict=True):
            assert weight > 0
            weights[tuple(frames[number]["name"] for number in stack)] += weight
    return profiles


def time_in(weights, frame):
    return sum(weight for stack, weight in weights.items() if any(frame in n for n in stack))


def test_times_are_those_of_the_call_paths(export, every_operation):
    path, gaps = export(every_operation, "speedscope")
    profiles = {name.split(" (")[0]: weights for name, weights in read(path).items()}
    assert not gaps
    assert profiles["sum of all ranks"] == sum((profiles[f"rank {r}"] for r in range(3)), Counter())
    rows = every_operation.call_paths().filter(rank=1)
    assert profiles["rank 1"].total() == rows.filter("main")["time_ns"].sum()
    in_mpi = rows.filter(mpi_function="MPI_Waitall")["time_ns"].sum()
    assert time_in(profiles["rank 1"], "MPI_Waitall") == in_mpi > 0
    resting = pl.col("path").list.eval(pl.element().struct.field("function")).list.contains("rest")
    sampled = rows.filter(resting)["time_ns"].sum()
    assert time_in(profiles["rank 1"], "rest (every_operation.py, line") == sampled > 0
    aside = every_operation.calls(ranks=1).filter(thread=1, function="MPI_Recv")
    assert time_in(profiles["rank 1, other threads"], "MPI_Recv") == pytest.approx(
        (aside["end_ns"] - aside["start_ns"]).sum(), rel=0.01, abs=1000
    )


def test_an_old_hung_run_has_its_lines_and_says_what_it_lacks(export, format_1):
    path, gaps = export(format_1, "speedscope")
    profiles = read(path)
    assert [sentence for (sentence,) in profiles.pop("Incomplete")] == sorted(gaps)
    assert any("no samples" in gap for gap in gaps)
    assert all(name.endswith("incomplete)") for name in profiles)
    weights = profiles["rank 0 (sampled outside MPI; incomplete)"]
    [send] = format_1.profile(ranks=0).filter(function="MPI_Send").to_dicts()
    assert weights[f"{send['file']}, line {send['line']}", "MPI_Send"] == send["total_ns"]
    assert time_in(weights, "MPI_Recv, not yet returned") > 0
