"""What holds for each format: it is private, overwrites nothing, and is complete or absent."""

import contextlib
import resource
import sys

import pytest

import mpiscope
from mpiscope.export.formats import Format
from mpiscope.export.trace import Trace

pytestmark = pytest.mark.any_mpi


@pytest.fixture(params=list(Format))
def kind(request):
    if request.param is Format.OTF2:
        request.getfixturevalue("otf2")
    return request.param


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_it_is_private_and_is_not_overwritten(export, restarted, kind):
    def contents():
        files = [path, *path.rglob("*")]
        return {each: (each.stat().st_mode, each.is_file() and each.read_bytes()) for each in files}

    path, _ = export(restarted, kind)
    before = contents()
    assert {mode & 0o077 for mode, _ in before.values()} == {0}
    with pytest.raises(mpiscope.Error, match="already exists"):
        export(restarted, kind, path)
    assert contents() == before


def test_an_interrupt_leaves_nothing(export, restarted, kind, tmp_path, monkeypatch):
    def interrupt(trace):
        assert (tmp_path / "out").exists()
        raise KeyboardInterrupt

    # Each writer asks for these last.
    monkeypatch.setattr(Trace, "gaps", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(restarted, kind, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_write_leaves_nothing(export, restarted, kind, tmp_path):
    kind.writer()
    with pytest.raises(mpiscope.Error, match=r"Cannot write .*out: "), files_limited_to(100):
        export(restarted, kind, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_otf2_leaves_nothing_if_the_room_goes_later(export, restarted, otf2, tmp_path, monkeypatch):
    Format.OTF2.writer()
    monkeypatch.setattr("os.posix_fallocate", lambda *_: None)
    with pytest.raises(mpiscope.Error, match="OTF2 library failed"), files_limited_to(100):
        export(restarted, "otf2", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "otf2", None)
    monkeypatch.delitem(sys.modules, "mpiscope.export.otf2", raising=False)
    with pytest.raises(mpiscope.Error, match=r"the extra mpiscope\[otf2\]"):
        Format.OTF2.writer()
