"""The released recordings, for the tests of the format and of the views."""

import os
import tarfile
from pathlib import Path

import pytest

import mpiscope


@pytest.fixture(scope="session")
def open_format(tmp_path_factory):
    """`open_format(number)` opens a new copy of that format's fixture."""

    def unpack(number):
        path = tmp_path_factory.mktemp(f"format-{number}")
        file = Path(__file__).parents[1] / "fixtures" / f"format-{number}.tar.xz"
        with tarfile.open(file) as archive:
            for member in archive:
                (path / member.name).write_bytes(archive.extractfile(member).read())
        # Another host's manifest that has only just changed would be taken for live.
        os.utime(path / "manifest.json", (0, 0))
        return mpiscope.open(path)

    return unpack


@pytest.fixture(scope="session")
def open_format_1(open_format):
    return lambda: open_format(1)
