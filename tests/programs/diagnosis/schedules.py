"""Seeded schedules of communication, correct by construction but for one planted fault.

Every rank takes its part in the steps in the same order, which cannot hang.
The arguments are seeds.
"""

import functools
import random
import sys
import time

from stage import last, play

FAULTS = (None, "deadlock", "missing_rank", "collective_mismatch", "unmatched_message", "straggler")
SENDS = ("Send", "Isend", "Ssend", "Issend")
RECEIVES = ("Recv", "Irecv", "any source", "any tag")
COLLECTIVES = ("Bcast", "Barrier", "Allreduce", "Ibarrier")


def schedule(seed):
    """The number of ranks, the steps, and the kind and the culprits of the fault."""
    pick = random.Random(seed)
    size = pick.choice([3, 4])
    length = pick.randrange(8, 20)
    place = pick.randrange(length)
    # Nothing after the fault is buffered, so it is known in which step each rank will stay.
    steps = [_step(pick, size, tag, tag >= place) for tag in range(length)]
    kind = FAULTS[seed % len(FAULTS)]
    count = {None: 0, "deadlock": pick.randrange(2, size + 1), "unmatched_message": 2}.get(kind, 1)
    culprits = pick.sample(range(size), count)
    steps.insert(place, (kind or "nothing", culprits))
    return size, [*steps, ("Barrier", 0)], kind, sorted(culprits)


def _step(pick, size, tag, synchronous):
    if pick.random() < 0.25:
        return pick.choice(COLLECTIVES[synchronous:]), pick.randrange(size)
    source, dest = pick.sample(range(size), 2)
    bytes = pick.choice([8, 1 << 18])
    send = pick.choice(SENDS[2 * synchronous :])
    return "message", (source, dest, tag, bytes, send, pick.choice(RECEIVES))


def _final_steps(steps, size):
    """The number of the step in which each rank stays, for those that the fault holds up."""
    final = {}
    for number, (name, detail) in enumerate(steps):
        everyone = name in (*COLLECTIVES, "collective_mismatch")
        ranks = range(size) if everyone else detail[:2] if name == "message" else detail
        if name in FAULTS or final.keys() & ranks:
            final = dict.fromkeys(ranks, number) | final
    return final


def follow(steps, comm):
    me = comm.rank
    final = _final_steps(steps, comm.size).get(me)
    for number, (name, detail) in enumerate(steps):
        mark = last if number == final else lambda value: value
        if name == "message":
            _message(comm, mark, *detail)
        elif name == "Bcast":
            comm.Bcast(bytearray(8), detail)
        elif name == "Ibarrier":
            mark(comm.Ibarrier()).Wait()
        elif name == "Barrier" or (name == "collective_mismatch" and me in detail):
            mark(comm).Barrier()
        elif name in ("Allreduce", "collective_mismatch"):
            mark(comm).Allreduce(MPI.IN_PLACE, bytearray(8), MPI.BOR)
        elif me not in detail:
            continue
        elif name == "deadlock":
            last(comm).Ssend(bytearray(8), detail[detail.index(me) - 1], 99)
        elif name == "unmatched_message" and me == detail[0]:
            last(comm).Ssend(bytearray(8), detail[1], 98)
        elif name == "unmatched_message":
            last(comm).Recv(bytearray(8), detail[0], 99)
        elif name == "straggler":
            last(time).sleep(3600)
        else:
            return


def _message(comm, mark, source, dest, tag, bytes, send, receive):
    if comm.rank == source:
        function, peer = send, dest
    elif comm.rank == dest:
        function = "Irecv" if receive == "Irecv" else "Recv"
        peer = MPI.ANY_SOURCE if receive == "any source" else source
        tag = MPI.ANY_TAG if receive == "any tag" else tag
    else:
        return
    if function.startswith("I"):
        mark(getattr(comm, function)(bytearray(bytes), peer, tag)).Wait()
    else:
        getattr(mark(comm), function)(bytearray(bytes), peer, tag)


if __name__ == "__main__":
    from mpi4py import MPI

    plans = [schedule(int(seed)) for seed in sys.argv[1:]]
    play(MPI.COMM_WORLD, [(size, functools.partial(follow, steps)) for size, steps, *_ in plans])
