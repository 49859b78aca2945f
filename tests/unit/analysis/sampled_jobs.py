"""A job whose ranks were sampled every 10 ms, written out with times in ms.

    job = SampledJob(2)
    job.step([(SOLVE, 100)], [(SOLVE, 100), (CHEMISTRY, 200)])  # each rank's work, then a barrier
    with job.ended() as snapshot: ...

A stack is a tuple of frames, outermost first. Nothing is sampled before MPI_Init returns.
"""

from mpiscope.analysis.query.paths import Frame

from .jobs import FILE
from .timed_jobs import MS, READY, TimedJob

PERIOD = 10


def own(function, line, code=None, file=FILE):
    return Frame(function, file, line, code or f"{function}_{line}()", None, False)


def installed(library, function, line=1):
    return Frame(function, f"/env/site-packages/{library}/core.py", line, None, library, False)


def native(library, function):
    return Frame(function, f"{library or 'program'}.so", None, None, library, True)


SOLVE = (own("<module>", 20), own("solve", 5))
CHEMISTRY = (own("<module>", 21), own("chemistry", 9))


class SampledJob(TimedJob):
    """With `sampling` off, the same job has no samples and no paths."""

    def __init__(self, size, sampling=True, **info):
        self._stacks, self._sampling = {}, False
        super().__init__(size, **info)
        self._sampling, self.now = sampling, READY

    def path(self, stack):
        number = 0
        for frame in stack:
            parent, is_new = number, (number, frame) not in self._stacks
            number = self._stacks.setdefault((parent, frame), len(self._stacks) + 1)
            if is_new:
                self[0].add("paths", path=number, parent=parent, **frame._asdict())
        return number

    def site(self, stack, **columns):
        """Gives the calls on the innermost frame's line this path, and gives that line."""
        last = stack[-1]
        place = {"file": last.file, "line": last.line, "code": last.code, "caller": last.function}
        path = self.path(stack) if self._sampling else None
        self[0].add("sites", site=last.line, path=path, **place, **columns)
        return last.line

    def sampled(self, rank, stack, start, end, ms=None, main=True, state="running", function=None):
        """One row of samples, which stand for `ms` of its span, or else for all of it."""
        ms = end - start if ms is None else ms
        if self._sampling and ms:
            row = {"tid": 100 + (not main), "main": main, "state": state, "function": function}
            row |= {"path": self.path(stack), "context": self._context()}
            row |= {"start_ns": round(start * MS), "end_ns": round(end * MS)}
            amounts = {"time_ns": round(ms * MS), "samples": max(round(ms / PERIOD), 1)}
            self[rank].add("stack_samples", **row, **amounts)

    def call(self, rank, function, start, end, line=1, **details):
        super().call(rank, function, start, end, line, **details)
        number, main = self.number(function, line)["function"], not details.get("thread")
        self.sampled(rank, (), start, end, main=main, function=number)

    def step(self, *work, barrier=10, line=30):
        """Each rank runs its list of (stack, ms). The barrier ends so long after the last entry."""
        entries = []
        for rank, parts in enumerate(work):
            entries.append(self.now)
            for stack, ms in parts:
                self.sampled(rank, stack, entries[-1], entries[-1] + ms)
                entries[-1] += ms
        self.now = max(entries) + barrier
        self.barrier(entries, self.now, line)

    def ended(self, at=None, cpu_share=1, live=False):
        """Its snapshot, in which every rank was last seen at that time, or else now."""
        at = at or self.now
        for rank in range(self.size):
            mpi_ns = 0
            for row in self[rank]._rows["totals"]:
                mpi_ns += row["total_ns"]
            for time, in_mpi in ((READY, (READY - 20) * MS), (at, mpi_ns)):
                sums = {"calls": 1, "mpi_ns": in_mpi, "cpu_ns": round(time * MS * cpu_share)}
                self[rank].add("activity", time_ns=time * MS, idle_ns=0, **sums)
        return self.snapshot(at / 1000, live)
