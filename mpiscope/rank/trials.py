"""In an engine: times a function for the tuner. Run as a script, it times copies of it."""

import contextlib
import functools
import json
import os
import pickle
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mpiscope.rank import probe, regions

_function: Callable[[], object] | None = None


def load_function(pickled: bytes) -> None:
    """The pickle also has a function with the notebook's globals. The engine's override those."""
    global _function
    _function, in_notebook = pickle.loads(pickled)
    own = _shell().user_ns
    in_notebook.__globals__.update({name: own[name] for name in own if not name.startswith("__")})


def load_cell(label: str, text: str) -> None:
    global _function
    shell = _shell()
    code = compile(shell.transform_cell(text), label, "exec")
    used = {name: shell.user_ns[name] for name in _names(code) if name in shell.user_ns}
    _function = functools.partial(_run_cell, code, used)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _run_cell(code: types.CodeType, variables: dict[str, Any]) -> None:
    """In a namespace of its own, so that what it assigns is gone afterwards."""
    exec(code, {"__name__": "__main__", **variables})


def release() -> None:
    global _function
    _function = None


def save_copy(folder: str) -> None:
    """Saves the function with this rank's values of the globals that it uses."""
    import cloudpickle  # type: ignore[import-untyped]

    with open(Path(folder, f"{_rank()}.pickle"), "wb") as file:
        pickle.dump((os.getcwd(), sys.path), file)
        cloudpickle.dump(_function, file)


def load_copy(folder: str) -> None:
    global _function
    with open(Path(folder, f"{_rank()}.pickle"), "rb") as file:
        directory, sys.path[:] = pickle.load(file)
        os.chdir(directory)
        _function = pickle.load(file)


def time_calls(region: str, calls: int) -> list[float]:
    """The seconds that each call takes on this rank. What it prints is discarded."""
    assert _function is not None
    times = []
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        for _ in range(calls):
            with _world() as world:
                if world is not None:
                    world.Barrier()
            with regions.region(region):
                started = time.perf_counter()
                _function()
                times.append(time.perf_counter() - started)
    return times


@contextlib.contextmanager
def _world() -> Iterator[Any]:
    """MPI_COMM_WORLD for calls that are not recorded, or None where MPI is not initialized."""
    mpi, current = sys.modules.get("mpi4py.MPI"), probe.current()
    with contextlib.nullcontext() if current is None else current.internal_calls():
        is_up = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
        yield mpi.COMM_WORLD if mpi is not None and is_up else None


def _rank() -> int:
    if (current := probe.current()) is not None:
        return current.rank
    with _world() as world:
        return int(world.Get_rank())


def main(folder: str, calls: str) -> None:
    from mpi4py import MPI

    load_copy(folder)
    times = MPI.COMM_WORLD.gather(time_calls("trial", int(calls)))
    if times is not None:
        # Not in a file, which another node might see only later.
        print(f"\nmpiscope times {json.dumps([max(each) for each in zip(*times, strict=True)])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
