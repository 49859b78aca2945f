"""Runs programs of `generator.py` on a real MPI. The arguments are their seeds.

A thread marks the call that the model leaves it in with `last`. Sleeps last until `release`.
"""

import functools
import sys
import threading

from generator import generate
from model import Run
from stage import last, make_way, play, wait_for_file

SMALL, LARGE = 8, 1 << 18
# More communicators than the probe keeps the counts of once they are freed.
MANY = 300


def fixed_ending(seed, finishes, runs=100):
    """A run to its end, if every library takes the program to the same places, and as asked."""
    program = generate(seed)
    run = Run(program, 0).settle().release()
    # A library may crash on a mismatch, or on a stray message once a communicator is made anew.
    agree = all(len({each.step for each in ranks.values()}) <= 1 for ranks in run.entered.values())
    posted = [each for own in run.operations.values() for each in own]
    strays = not run.finished or any(each.kind == "send" and not each.match for each in posted)
    if run.finished != finishes or not agree or (strays and any(run.forgotten.values())):
        return None
    # A rank that polls for ever has no last call to be seen in.
    if any(thread.step and thread.step.function == "Testall" for thread in run.threads.values()):
        return None
    others = (Run(program, number).settle().release() for number in range(1, runs))
    ranks = range(program.size)
    same = all(other.places(rank) == run.places(rank) for other in others for rank in ranks)
    return run if same else None


class Player:
    """One rank of a program."""

    def __init__(self, seed, comm):
        self._ending = Run(generate(seed), 0).settle().release()
        self._program, self._rank = self._ending.program, comm.rank
        self._comms = [
            comm.Split(0, members.index(comm.rank))
            if comm.rank in members
            else comm.Split(MPI.UNDEFINED)
            for members in self._program.comms
        ]
        self._alone, self._buffers = MPI.COMM_SELF.Dup(), []
        self._helper = threading.Thread(target=self._follow, args=(1,))
        make_way()
        self._helper.start()
        self._follow(0)

    def _follow(self, number, start=0):
        thread, requests = self._ending.threads.get((self._rank, number)), []
        for place, step in list(enumerate(thread.steps if thread else ()))[start:]:
            if place == thread.place and step.kind != "join":
                last()
            if step.kind == "finalize":
                rest = MPI.Comm.Create_keyval(delete_fn=lambda *_, n=place: self._follow(0, n + 1))
                MPI.COMM_SELF.Set_attr(rest, None)
                MPI.Finalize()
                return
            request = getattr(self, f"_{step.kind}")(step, requests)
            if not step.blocks:
                requests.append(request)

    def _buffer(self, size):
        self._buffers.append(buffer := bytearray(size))
        return buffer

    def _on_comm(self, step, rank):
        return MPI.ANY_SOURCE if rank is None else self._program.comms[step.comm].index(rank)

    def _message(self, step, function, size):
        tag = MPI.ANY_TAG if step.tag is None else step.tag
        route = self._on_comm(step, step.peer), tag
        buffer = () if "robe" in function else (self._buffer(size),)
        result = getattr(self._comms[step.comm], function)(*buffer, *route)
        if function.endswith("_init"):
            result.Start()
        return result

    def _send(self, step, _):
        return self._message(step, step.function, LARGE if step.large else SMALL)

    def _receive(self, step, _):
        result = self._message(step, step.function.replace("Cancel", "Irecv"), LARGE)
        if step.function == "Cancel":
            result.Cancel()
        if step.function == "Mprobe":
            result.Recv(self._buffer(LARGE))
        return result

    def _exchange(self, step, _):
        dest, source = self._on_comm(step, step.peer), self._on_comm(step, step.source)
        sent, received = self._buffer(LARGE if step.large else SMALL), self._buffer(LARGE)
        self._comms[step.comm].Sendrecv(sent, dest, step.tag, received, source, step.tag)

    def _collective(self, step, _):
        name, members = step.function.lower(), self._program.comms[step.comm]
        size = SMALL * (self._rank in step.among)
        root = () if step.peer is None else (self._on_comm(step, step.peer),)
        if name.endswith("alltoallv"):
            counts = [size * (rank in step.among) for rank in members]
            arguments = [[self._buffer(LARGE), counts, MPI.BYTE] for _ in range(2)]
        elif name.endswith("reduce"):
            arguments = [[self._buffer(SMALL), size], [self._buffer(SMALL), size], MPI.BOR]
        else:
            arguments = [[self._buffer(SMALL), size]] * name.endswith("bcast")
        return getattr(self._comms[step.comm], step.function)(*arguments, *root)

    def _wait(self, step, requests):
        if step.function == "Waitany" and requests:
            del requests[MPI.Request.Waitany(requests)]
            return
        while step.function == "Testall" and not MPI.Request.Testall(requests):
            pass
        MPI.Request.Waitall(requests)
        requests.clear()

    def _sleep(self, *_):
        wait_for_file("release")

    def _free(self, step, _):
        self._comms[step.comm].Free()

    def _churn(self, *_):
        for _ in range(MANY):
            self._alone.Dup().Free()

    def _join(self, *_):
        self._helper.join()


if __name__ == "__main__":
    from mpi4py import MPI

    seeds = [int(seed) for seed in sys.argv[1:]]
    play(MPI.COMM_WORLD, [(generate(n).size, functools.partial(Player, n)) for n in seeds])
