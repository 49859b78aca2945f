"""Runs that want the same directory."""

import concurrent.futures
import threading
from unittest import mock

import pytest

import mpiscope
from mpiscope.launch import new_recording
from mpiscope.launch.new_recording import NewRecording
from mpiscope.recording import directory
from mpiscope.recording.writer import Writer


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr(new_recording, "Collector", mock.Mock())


@pytest.mark.parametrize("exists", [False, True])
def test_of_runs_that_start_together_one_gets_the_directory(tmp_path, exists):
    path, together = tmp_path / "run", threading.Barrier(8)
    if exists:
        path.mkdir()

    def claim():
        together.wait()
        return NewRecording(path, "1GB", 1, {})

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        errors = [each.exception() for each in [pool.submit(claim) for _ in range(8)]]
    assert errors.count(None) == 1
    for error in filter(None, errors):
        assert isinstance(error, mpiscope.Error)
        assert "another run is writing" in str(error)
    assert [file.name for file in path.iterdir()] == [directory.LOCK]


def test_a_run_that_comes_and_goes_during_a_claim_keeps_its_recording(tmp_path, monkeypatch):
    refuse_unless_empty = directory._refuse_unless_empty

    def overtake(path, names):
        monkeypatch.setattr(directory, "_refuse_unless_empty", refuse_unless_empty)
        Writer(directory.create(path), {"size": 3}, 2**20).close(0)

    monkeypatch.setattr(directory, "_refuse_unless_empty", overtake)
    with pytest.raises(mpiscope.Error, match="already holds a recording"):
        NewRecording(tmp_path, "1GB", 1, {})
    assert [file.name for file in tmp_path.iterdir()] == [directory.MANIFEST]
    assert mpiscope.open(tmp_path).info()["size"] == 3


def test_a_failed_run_removes_only_its_own_files(tmp_path):
    failed = NewRecording(tmp_path / "runs", "1GB", 1, {})
    Writer(failed.path, {}, 2**20)
    (failed.path / "results.txt").touch()
    inner = NewRecording(failed.path / "second", "1GB", 1, {})
    failed.discard()
    left = sorted(file.name for file in failed.path.rglob("*"))
    assert left == ["results.txt", "second", directory.LOCK]
    inner.discard()
    assert not inner.path.exists()


@pytest.mark.parametrize("rate", [-1, 1001, 0.5, float("nan"), "100", None, True])
def test_a_bad_sample_rate_is_refused_before_anything_is_made(tmp_path, rate):
    with pytest.raises(mpiscope.Error, match="from 1 to 1000, or 0 for no sampling, not "):
        NewRecording(tmp_path / "run", "1GB", 1, {}, sample_rate=rate)
    assert not (tmp_path / "run").exists()
