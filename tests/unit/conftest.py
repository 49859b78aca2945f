"""The released recording, for the tests of the format and of the views."""

import os
import tarfile
from pathlib import Path

import pytest

import mpiscope


@pytest.fixture(scope="session")
def open_format_1(tmp_path_factory):
    """`open_format_1()` opens a new copy of the fixture."""

    def unpack():
        path = tmp_path_factory.mktemp("format-1")
        with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz") as archive:
            for member in archive:
                (path / member.name).write_bytes(archive.extractfile(member).read())
        # Another host's manifest that has only just changed would be taken for live.
        os.utime(path / "manifest.json", (0, 0))
        return mpiscope.open(path)

    return unpack
