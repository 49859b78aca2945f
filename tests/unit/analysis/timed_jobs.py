"""A job whose calls are written out with their times in ms, with the totals that they add up to."""

from collections import Counter

from mpiscope.recording.codes import Flag, Op

from .jobs import WORLD, Job

MS = 10**6
POSTS, COMPLETES = int(Flag.POSTS), int(Flag.COMPLETES)
# When MPI_Init returns.
READY = 100


class TimedJob(Job):
    def __init__(self, size, engines=False, **info):
        super().__init__(size, **info)
        self.size, self._engines = size, engines
        self._made, self._ordinals, self._last_ns, self._runs = Counter(), Counter(), {}, Counter()
        self._contexts = {}
        # The region in which the next calls are made, and whether their records are lost.
        self.open_region, self.is_losing = None, False
        for rank in range(size):
            self.call(rank, "Init", 20, READY, line=99)
            self[rank].has(first_seen_ns=10 * MS, late=False)
            self[rank].add("activity", time_ns=150 * MS, calls=1, mpi_ns=0, idle_ns=engines * MS)

    def call(self, rank, function, start, end, line=1, repeats=1, outside=0, thread=0, **operation):
        key = {"thread": thread, "context": self._context(), **self.number(function, line)}
        span = {"start_ns": start * MS, "end_ns": end * MS}
        if self.is_losing:
            self[rank].add("drops", stage="ring", name="calls", count=repeats, **span)
        else:
            row = {"op": 0, "flags": 0, "comm": WORLD, "outside_ns": outside * MS} | operation
            row |= {"seq": self._made[rank, thread], "repeats": repeats}
            self[rank].add("records", **key, **span, **row, sent_bytes=0, received_bytes=0)
        self._made[rank, thread] += repeats
        covered = {"after_ns": self._last_ns.get((rank, *key.values()), -1), "last_ns": start * MS}
        self._last_ns[rank, *key.values()] = start * MS
        sums = {"calls": repeats, "total_ns": (end - start - outside) * MS}
        self[rank].add("totals", **key, **covered, **sums, sent_bytes=0, received_bytes=0)

    def _context(self):
        if self.open_region is None:
            return 0
        if self.open_region not in self._contexts:
            self._contexts[self.open_region] = len(self._contexts) + 1
            self[0].add("contexts", context=len(self._contexts), name=self.open_region)
        return self._contexts[self.open_region]

    def barrier(self, entries, end, line=1):
        self._ordinals["barrier"] += 1
        operation = {"op": int(Op.COLLECTIVE), "ordinal": self._ordinals["barrier"]}
        for rank, start in enumerate(entries):
            self.call(rank, "Barrier", start, end, line, flags=POSTS | COMPLETES, **operation)

    def message(self, source, sent, dest, received, line=1):
        """`sent` and `received` are the start and end of the two calls."""
        self._ordinals[source, dest] += 1
        same = {"flags": POSTS | COMPLETES, "tag": 0, "ordinal": self._ordinals[source, dest]}
        self.call(source, "Send", *sent, line, op=int(Op.SEND), peer=dest, **same)
        self.call(dest, "Recv", *received, line, op=int(Op.RECEIVE), peer=source, **same)

    def region(self, name, *spans):
        """One run of it on each rank."""
        for rank, (start, end) in enumerate(spans):
            span = {"start_ns": start * MS, "end_ns": end * MS}
            self[rank].add("regions", name=name, index=self._runs[name], **span)
        self._runs[name] += 1

    def finalize(self, *entries):
        self.open_region, self.is_losing = None, False
        for rank, start in enumerate(entries):
            self.call(rank, "Finalize", start, max(entries) + 50, line=99)
            self[rank].has(state="finished")
        return self


def imbalanced(lose=False):
    """Two steps, in which rank 1 computes for 300 ms and rank 0 for 100. A barrier takes 100."""
    job = TimedJob(2)
    job.open_region = "step"
    job.barrier([200, 400], 500)
    job.is_losing = lose
    job.barrier([600, 800], 900)
    job.region("step", (100, 500), (100, 500))
    job.region("step", (500, 900), (500, 900))
    return job.finalize(900, 900)


def taking_turns():
    """The same, but rank 0 is the slow one in the second step."""
    job = TimedJob(2)
    job.barrier([200, 400], 500)
    job.barrier([800, 600], 900, line=2)
    return job.finalize(900, 900)


def pipeline():
    """Each of three ranks computes for 100 ms once it has the message, which takes 50."""
    job = TimedJob(3)
    job.message(0, (200, 210), 1, (100, 250))
    job.message(1, (350, 360), 2, (100, 400))
    return job.finalize(210, 360, 500)


def cells():
    """Engines run two cells, which reach rank 1 later than rank 0, and are idle in between."""
    job = TimedJob(2, engines=True)
    job.open_region = "cell 1"
    job.barrier([1100, 1300], 1400)
    job.region("cell 1", (1000, 1400), (1200, 1400))
    job.region("cell 2", (3000, 3100), (3050, 3400))
    return job.finalize(4000, 4000)
