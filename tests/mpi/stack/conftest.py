"""Small tools, built on demand, and the file in which they say what they saw."""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest

import mpiscope

TOOLS = Path(__file__).parents[2] / "programs" / "tools"


class Trace:
    def __init__(self, path):
        self.path = path
        path.touch()

    def take(self, rank=0):
        """One rank's lines since the last time."""
        lines = [line.split(" ", 1) for line in self.path.read_text().splitlines()]
        self.path.write_text("".join(f"{who} {what}\n" for who, what in lines if who != str(rank)))
        return [what for who, what in lines if who == str(rank)]


@pytest.fixture(scope="package")
def trace_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace"
    with mock.patch.dict(os.environ, TRACE=str(path)):
        yield path


@pytest.fixture
def trace(trace_path):
    trace_path.write_text("")
    return Trace(trace_path)


@pytest.fixture(scope="package")
def build(mpi):
    """`build("tracer.c", NAME='"a"')` is a shared library, with those macros."""

    @functools.cache
    def build(source, *more, shared=True, name=None, **macros):
        flags = [f"-I{mpiscope.get_include()}", "-Wall", "-Wextra", "-Werror"]
        flags += [f"-D{macro}={value}" for macro, value in macros.items()]
        flags += [TOOLS / each if each.endswith(".c") else each for each in more]
        main = source if "\n" in source else TOOLS / source
        return str(mpi.compile(main, shared=shared, flags=flags, name=name))

    return build


@pytest.fixture(scope="package")
def tracer(build):
    return lambda name, *more, **macros: build("tracer.c", *more, NAME=f'"{name}"', **macros)


@pytest.fixture(scope="package")
def pmpi(build):
    return lambda name: build("pmpi.c", name=f"{name}.so", NAME=f'"{name}"')
