"""Seeded schedules of communication, correct by construction but for one planted fault.

Every rank takes its part in the steps in the same order, which cannot hang.
The arguments are seeds.
"""

import functools
import random
import sys
import time

from stage import play

FAULTS = (None, "deadlock", "missing_rank", "collective_mismatch", "unmatched_message", "straggler")
SENDS = ("Send", "Ssend", "Isend", "Issend")
RECEIVES = ("Recv", "Irecv", "any source", "any tag")
COLLECTIVES = ("Barrier", "Bcast", "Allreduce", "Ibarrier")


def schedule(seed):
    """The number of ranks, the steps, and the kind and the culprits of the fault."""
    pick = random.Random(seed)
    size = pick.choice([3, 4])
    steps = [_step(pick, size, tag) for tag in range(pick.randrange(8, 20))]
    kind = FAULTS[seed % len(FAULTS)]
    count = {None: 0, "deadlock": pick.randrange(2, size + 1), "unmatched_message": 2}.get(kind, 1)
    culprits = pick.sample(range(size), count)
    steps.insert(pick.randrange(len(steps)), (kind or "nothing", culprits))
    return size, [*steps, ("Barrier", 0)], kind, sorted(culprits)


def _step(pick, size, tag):
    if pick.random() < 0.25:
        return pick.choice(COLLECTIVES), pick.randrange(size)
    source, dest = pick.sample(range(size), 2)
    bytes = pick.choice([8, 1 << 18])
    return "message", (source, dest, tag, bytes, pick.choice(SENDS), pick.choice(RECEIVES))


def follow(steps, comm):
    me = comm.rank
    for name, detail in steps:
        if name == "message":
            _message(comm, *detail)
        elif name == "Bcast":
            comm.Bcast(bytearray(8), detail)
        elif name == "Ibarrier":
            comm.Ibarrier().Wait()
        elif name == "Barrier" or (name == "collective_mismatch" and me in detail):
            comm.Barrier()
        elif name in ("Allreduce", "collective_mismatch"):
            comm.Allreduce(MPI.IN_PLACE, bytearray(8), MPI.BOR)
        elif me not in detail:
            continue
        elif name == "deadlock":
            comm.Ssend(bytearray(8), detail[detail.index(me) - 1], 99)
        elif name == "unmatched_message" and me == detail[0]:
            comm.Ssend(bytearray(8), detail[1], 98)
        elif name == "unmatched_message":
            comm.Recv(bytearray(8), detail[0], 99)
        elif name == "straggler":
            time.sleep(3600)
        else:
            return


def _message(comm, source, dest, tag, bytes, send, receive):
    request = None
    if comm.rank == source:
        request = getattr(comm, send)(bytearray(bytes), dest, tag)
    elif comm.rank == dest:
        source = MPI.ANY_SOURCE if receive == "any source" else source
        tag = MPI.ANY_TAG if receive == "any tag" else tag
        request = (comm.Irecv if receive == "Irecv" else comm.Recv)(bytearray(bytes), source, tag)
    if request:
        request.Wait()


if __name__ == "__main__":
    from mpi4py import MPI

    plans = [schedule(int(seed)) for seed in sys.argv[1:]]
    play(MPI.COMM_WORLD, [(size, functools.partial(follow, steps)) for size, steps, *_ in plans])
