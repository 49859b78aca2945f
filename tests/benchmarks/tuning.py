"""The tuner on two engines: against an exhaustive search, against the defaults, and on nothing."""

import contextlib
import io
import random
import statistics
import sys
import tempfile
import time

from measuring import print_heading, print_row

import mpiscope
from mpiscope.control.tuning import candidates
from mpiscope.control.tuning.engines import pickled
from mpiscope.control.tuning.function import Function
from mpiscope.launch.mpi.library import find_mpi
from mpiscope.rank import trials

# The exhaustive search measures each algorithm about as often as the tuner measures its winner.
REPEATS = 10
TUNINGS = 5
ALGORITHMS = {
    "Open MPI": "coll_tuned_allreduce_algorithm",
    "MPICH": "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM",
    "Intel MPI": "MPIR_CVAR_USE_ALLREDUCE",
}


def allreduces(size, calls):
    """Open MPI heeds a written algorithm only on a new communicator."""

    def function():
        import numpy as np
        from mpi4py import MPI

        comm = MPI.COMM_WORLD.Dup()
        ones, total = np.ones(size // 8), np.zeros(size // 8)
        for _ in range(calls):
            comm.Allreduce(ones, total)
        comm.Free()

    return function


LARGE = allreduces(4 << 20, 20)
WORKLOADS = {"8 B": allreduces(8, 20_000), "4 MiB": LARGE}


@contextlib.contextmanager
def engines():
    cvars = {"coll_tuned_use_dynamic_rules": True} if find_mpi().vendor == "Open MPI" else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        mpiscope.start(2, output=folder, cvars=cvars, sample_rate=0) as scope,
    ):
        yield scope


def search_exhaustively(scope, name):
    """Each setting's median time, by the tuner's own way of running a trial."""
    load = trials.load_function, pickled(LARGE)
    with Function(scope._tuner._engines, load, "exhaustive", lambda: None) as subject:
        _, profile = subject.first_run(60)
        [every] = subject.plan(candidates.choose(profile, {name: None}), {}, [])
        times = {(): [], **{(each,): [] for each in every.settings}}
        for _ in range(REPEATS):
            for settings in random.sample(list(times), len(times)):
                times[settings].append(subject.measure(settings, every.needs_launch))
    values = {each: each[0].value if each else profile.value(name) for each in times}
    return {values[each]: (each, statistics.median(times[each])) for each in times}


def against_exhaustive():
    mpi = find_mpi()
    name = ALGORITHMS[mpi.vendor]
    print_heading(f"Tuning Allreduce of 4 MiB from the slowest algorithm, on {mpi}")
    with engines() as scope:
        started = time.monotonic()
        found = search_exhaustively(scope, name)
        exhaustive_s = time.monotonic() - started
        times = {value: time_s for value, (_, time_s) in found.items()}
        poor, best = max(times, key=times.get), min(times, key=times.get)
        print_row(
            f"{best} over {poor}", f"{times[poor] / times[best]:.2f}", f"{exhaustive_s:.0f} s"
        )
        for cvar, value in candidates.assignments(found[poor][0]).items():
            scope._control.set_cvar(cvar, value, try_at_launch=False)
        shares, ratios = [], []
        for _ in range(TUNINGS):
            started = time.monotonic()
            chosen = scope.tune(LARGE).cvars.get(name, poor)
            ratios.append((time.monotonic() - started) / exhaustive_s)
            shares.append((times[poor] - times[chosen]) / (times[poor] - times[best]))
    for measure, values, target, is_met in (
        ("share of the exhaustive search's gain", shares, "at least 90%", lambda x: x >= 0.9),
        ("share of its time", ratios, "at most 33%", lambda x: x <= 1 / 3),
    ):
        median, spread = statistics.median(values), f"{min(values):.0%} to {max(values):.0%}"
        print_row(measure, f"{median:.0%}", spread, target, is_met(median))


def against_defaults():
    print_heading(f"Speedup of Allreduce over the defaults of {find_mpi()}")
    with engines() as scope:
        for size, function in WORKLOADS.items():
            tuning = scope.tune(function)
            interval = (
                "" if tuning.interval is None else "{:.2f} to {:.2f}".format(*tuning.interval)
            )
            winner = list(tuning.cvars.values())[-1] if tuning.cvars else "no gain"
            print_row(f"{size}: {winner}", f"{tuning.speedup:.2f}", interval)


class Idle(mpiscope.Tool):
    def initialize(self):
        self.add_cvar("does_nothing", 0)


def on_nothing():
    print_heading("Tuning a cvar that does nothing")
    with engines() as scope:
        scope.add_tool(Idle())
        tunings = [scope.tune(LARGE, {"does_nothing": [1, 2, 3]}) for _ in range(20)]
    claims, tested = sum(bool(t.cvars) for t in tunings), sum(bool(t.interval) for t in tunings)
    print_row("gains claimed in 20", claims, f"{tested} had a winner", "at most 1", claims <= 1)


PARTS = {part.__name__: part for part in (against_exhaustive, against_defaults, on_nothing)}


def main(names=PARTS):
    import cloudpickle

    # The engines cannot import this file.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    for name in names:
        PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:] or PARTS)
