"""mpi4py's own tests, from the source distribution that MPI4PY_SOURCE names."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

RANKS = 2
# The suite spawns beyond the cores that its own ranks take.
MAY_SPAWN = {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
ABOUT_THE_WORLD = {
    "communicators": [
        *("test_comm*.py", "test_group.py", "test_attributes.py", "test_errhandler.py"),
        *("test_environ.py", "test_handle.py", "test_session.py", "test_ulfm.py"),
    ],
    "collectives": ["test_cco_*.py"],
}

pytestmark = pytest.mark.timeout(3600)


def read_outcomes(folder):
    """The last word of each rank on each test, and the tracebacks."""
    outcomes, tracebacks = {}, {}
    for rank in range(RANKS):
        for line in (folder / f"{rank}.jsonl").read_text().splitlines():
            test, outcomes[test, rank], tracebacks[test, rank] = json.loads(line)
    return outcomes, tracebacks


@pytest.fixture(scope="module")
def source(missing):
    if "MPI4PY_SOURCE" not in os.environ:
        missing("needs mpi4py's source; run `make test-mpi4py`")
    return Path(os.environ["MPI4PY_SOURCE"])


@pytest.fixture(scope="module")
def runs(mpi, source, tmp_path_factory):
    watched = tmp_path_factory.mktemp("watched")
    options = {"program": "mpi4py_suite.py", "ranks": RANKS, "env": MAY_SPAWN, "timeout_s": 1500}
    # This takes minutes and does not depend on mpiscope, so it is kept.
    plain = source / "unwatched" / f"{mpi.vendor} {'.'.join(map(str, mpi.version))}"
    if not plain.exists():
        draft = tmp_path_factory.mktemp("plain")
        mpi.run(args=[source / "test", draft], **options)
        shutil.move(draft, plain)
    recording = mpi.record(args=[source / "test", watched], check=True, **options)
    return read_outcomes(plain)[0], *read_outcomes(watched), recording


def test_each_test_ends_as_it_does_unwatched(runs):
    plain, watched, tracebacks, _ = runs
    differences = [
        f"{key}: {plain.get(key)}, but watched {watched.get(key)}\n{tracebacks.get(key) or ''}"
        for key in sorted(plain.keys() | watched.keys())
        if plain.get(key) != watched.get(key)
    ]
    assert not differences, "\n".join(differences)
    kinds = [outcome.partition(":")[0] for (_, rank), outcome in plain.items() if rank == 0]
    print({kind: kinds.count(kind) for kind in set(kinds)})
    assert kinds.count("passed") > 1000


@pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")
def test_the_watched_run_was_recorded(runs):
    recording = runs[-1]
    ranks = recording.ranks().filter(pl.col("rank") < RANKS)
    assert ranks["state"].to_list() == ["finished"] * RANKS
    assert ranks["made"].min() > 1_000_000
    for rank in range(RANKS):
        profile = recording.profile(ranks=[rank]).drop_nulls("file")
        assert profile["function"].n_unique() > 300
        assert profile.filter(pl.col("file").str.contains("/test_"))["file"].n_unique() > 50


@pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")
def test_the_checks_find_only_the_errors_that_it_provokes(mpi, runs):
    errors = [each for each in runs[-1].diagnose() if each.severity == "error"]
    print(runs[-1].path, *errors, sep="\n")
    others = [
        (each.kind, {Path(site.file).name for site in each.sites})
        for each in errors
        if each.kind != "mpi_error"
    ]
    assert len(others) < len(errors)
    # MPICH has no MPIX_Comm_iagree, so mpi4py calls MPI_Iallreduce. testIAgree has one rank call
    # that before a barrier and the other after it, which the standard forbids for a collective.
    assert others == [("collective_mismatch", {"test_ulfm.py"})] * (mpi.vendor == "MPICH")


@pytest.mark.parametrize("patterns", ABOUT_THE_WORLD.values(), ids=ABOUT_THE_WORLD)
def test_beside_a_reserved_rank(mpi, source, patterns, tmp_path_factory):
    plain, watched = map(tmp_path_factory.mktemp, ["plain", "watched"])
    options = {"program": "mpi4py_suite.py", "ranks": RANKS, "timeout_s": 1500}
    mpi.run(args=[source / "test", plain, *patterns], **options)
    mpi.record(args=[source / "test", watched, *patterns], reserve=1, **options)
    outcomes, tracebacks = read_outcomes(watched)
    assert outcomes == read_outcomes(plain)[0], "\n".join(filter(None, tracebacks.values()))
    kinds = Counter(each.partition(":")[0] for (_, rank), each in outcomes.items() if rank == 0)
    print(kinds)
    assert kinds["passed"] > 100
