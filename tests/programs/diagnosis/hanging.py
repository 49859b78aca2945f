"""Programs that hang. The line that a finding must name ends in `# here`.

Each thread marks the call that it stays in with `last`, unless that is MPI_Finalize. A case says
which ranks then hold the `gil`, and whether the main threads are `parked` in a join.
"""

import ctypes
import re
import sys
import threading
import time

from stage import case, last, play_named

SMALL, LARGE = 8, 1 << 20


def data(size=SMALL):
    return bytearray(size)


def deadlock(ranks, culprits, certain=True, **more):
    return case(ranks, kind="deadlock", culprits=culprits, certain=certain, **more)


def missing(ranks, culprits, certain=True, **more):
    return case(ranks, kind="missing_rank", culprits=culprits, certain=certain, **more)


def mismatch(ranks, culprits, **more):
    return case(ranks, kind="collective_mismatch", culprits=culprits, certain=True, **more)


def unmatched(ranks, culprits, **more):
    return case(ranks, kind="unmatched_message", culprits=culprits, certain=True, **more)


def straggler(ranks, culprits, **more):
    return case(ranks, kind="straggler", culprits=culprits, certain=False, **more)


@deadlock(2, [0, 1], says="sending 1 MiB to rank")
def both_send_first(comm):
    last(comm).Send(data(LARGE), 1 - comm.rank)  # here


@deadlock(2, [0, 1])
def both_receive_first_in_lowercase(comm):
    last(comm).recv(source=1 - comm.rank)  # here


@deadlock(4, [0, 1, 2], held=[0, 1, 2, 3], says="queued behind")
def ring_of_synchronous_sends_with_one_behind(comm):
    if comm.rank < 3:
        last(comm).Ssend(data(), (comm.rank + 1) % 3)  # here
    last(comm).Barrier()


@deadlock(1, [0], says="for itself")
def receive_from_self(comm):
    last(comm).Recv(data(), 0)  # here


@deadlock(2, [0, 1], says="any rank")
def wildcards_all_round(comm):
    last(comm).Recv(data(), MPI.ANY_SOURCE)  # here


@deadlock(2, [0, 1])
def waitall_with_one_message_short(comm):
    other = 1 - comm.rank
    requests = [comm.Irecv(data(), other), comm.Irecv(data(), other), comm.Isend(data(), other)]
    MPI.Request.Waitall(last(requests))  # here


@deadlock(3, [0, 1, 2])
def waitany_for_two_who_wait_back(comm):
    sources = [1, 2] if comm.rank == 0 else [0]
    MPI.Request.Waitany(last([comm.Irecv(data(), source) for source in sources]))  # here


@deadlock(2, [0, 1], says="to join in")
def barriers_on_two_communicators_in_opposite_order(comm):
    both = [comm.Dup(), comm.Dup()]
    last(both[comm.rank]).Barrier()  # here


@deadlock(2, [0, 1])
def nonblocking_collective_against_a_receive(comm):
    if comm.rank == 0:
        sums = data()
        last(comm.Iallreduce(MPI.IN_PLACE, sums, MPI.BOR)).Wait()  # here
    else:
        last(comm).Recv(data(), 0)


@deadlock(2, [0, 1])
def across_an_intercommunicator(comm):
    inter = comm.Split(comm.rank).Create_intercomm(0, comm, 1 - comm.rank)
    last(inter).Recv(data(), MPI.ANY_SOURCE)  # here


@deadlock(2, [0, 1])
def persistent_receives(comm):
    request = comm.Recv_init(data(), 1 - comm.rank)
    request.Start()
    last(request).Wait()  # here


@deadlock(2, [0, 1])
def probes(comm):
    last(comm).Probe(1 - comm.rank)  # here


@deadlock(2, [0, 1], threads=2, parked=True)
def in_threads_that_the_main_thread_joins(comm):
    def listen(tag):
        last(comm).Recv(data(), 1 - comm.rank, tag)  # here

    threads = [threading.Thread(target=listen, args=(tag,)) for tag in (1, 2)]
    for thread in threads:
        thread.start()
    threads[0].join()


@deadlock(2, [0, 1], gil=[0, 1])
def holding_the_gil(comm):
    handle = ctypes.c_int if MPI._sizeof(MPI.Comm) == 4 else ctypes.c_void_p
    send = ctypes.PyDLL(None if hasattr(ctypes.PyDLL(None), "MPI_Ssend") else libmpi()).MPI_Ssend
    last(send)(b"", 0, handle(MPI.BYTE.handle), 1 - comm.rank, 0, handle(comm.handle))  # here


def libmpi():
    with open("/proc/self/maps") as maps:
        return next(line.split()[-1] for line in maps if re.search(r"/libmpi(ch|_abi)?\.so", line))


@deadlock(2, [0, 1], certain=False, says="only polling")
def spinning_on_test(comm):
    request = comm.Irecv(data(), 1 - comm.rank)
    last(polls=True)
    while not request.Test():  # here
        pass


@deadlock(2, [0, 1], certain=False, says="only polling")
def napping_between_probes(comm):
    last(polls=True)
    while not comm.Iprobe(1 - comm.rank):  # here
        time.sleep(0.002)


@deadlock(2, [0, 1], certain=False, says="other threads")
def with_a_timer_that_might_yet_send(comm):
    threading.Timer(3600, comm.Send, (data(), 1 - comm.rank)).start()
    last(comm).Recv(data(), 1 - comm.rank)  # here


@missing(3, [1, 2], says="never got there: each reached MPI_Finalize")
def collective_under_if_rank_is_zero(comm):
    if comm.rank == 0:
        last(comm).Barrier()  # here


@missing(3, [2], held=[0, 1], says="raised ZeroDivisionError (division by zero) at line")
def one_rank_raises(comm):
    1 / (comm.rank - 2)
    last(comm).Allreduce(MPI.IN_PLACE, data(), MPI.BOR)  # here


@missing(3, [0], held=[1, 2])
def workers_never_told_to_stop(comm):
    if comm.rank == 0:
        comm.send("work", 1)
        comm.send("work", 2)
    else:
        comm.recv(source=MPI.ANY_SOURCE)
        last(comm).recv(source=MPI.ANY_SOURCE)  # here


@missing(3, [2], held=[0, 1], says="queued behind")
def pipeline_whose_source_is_gone(comm):
    if comm.rank < 2:
        last(comm).Recv(data(), comm.rank + 1)  # here


@missing(2, [1])
def large_send_to_a_finished_rank(comm):
    if comm.rank == 0:
        last(comm.Isend(data(LARGE), 1)).Wait()  # here


@missing(2, [1])
def one_message_short_on_a_communicator_that_the_sender_freed(comm):
    work = comm.Dup()
    if comm.rank == 0:
        work.Recv(data(), 1)
        last(work).Recv(data(), 1)  # here
    else:
        work.Send(data(), 0)
        work.Free()


@missing(2, [0])
def broadcast_whose_root_exits(comm):
    if comm.rank == 0:
        sys.exit()
    last(comm).bcast(None, root=0)  # here


@missing(2, [1], certain=False, says="inferred")
def fence_on_one_rank(comm):
    window = MPI.Win.Allocate(8, comm=comm)
    if comm.rank == 0:
        last(window).Fence()  # here


@mismatch(3, [1], says="odd one out")
def barrier_among_allreduces(comm):
    if comm.rank == 1:
        last(comm).Barrier()  # here
    else:
        last(comm).Allreduce(MPI.IN_PLACE, data(), MPI.BOR)


@mismatch(2, [0, 1], says="disagree on the root")
def each_takes_the_other_for_root(comm):
    last(comm).Bcast(data(), root=1 - comm.rank)  # here


@mismatch(3, [2])
def broadcast_that_one_rank_skips(comm):
    if comm.rank != 2:
        # An MPI may or may not let this return.
        last(comm).Bcast(data(LARGE), root=0)
    last(comm).Allreduce(MPI.IN_PLACE, data(), MPI.BOR)  # here


@mismatch(3, [0], says="parted at number 2")
def extra_barrier_that_shows_only_later(comm):
    for step in range(3):
        if step == 1 and comm.rank == 0:
            comm.Barrier()
        (last(comm) if (step, comm.rank) == (2, 0) else comm).Barrier()  # here
    last(comm).Allreduce(MPI.IN_PLACE, data(), MPI.BOR)


@mismatch(3, [0], says=" called allreduce (hanging.py, line")
def lowercase_reduction_in_a_helper_under_an_if(comm):
    def norm(on):
        return on.allreduce(1.0) ** 0.5

    norm(comm)
    if comm.rank == 0:
        norm(last(comm))  # here
    last(comm).Barrier()


@mismatch(2, [0, 1])
def blocking_against_nonblocking(comm):
    if comm.rank == 0:
        last(comm).Allreduce(MPI.IN_PLACE, data(), MPI.BOR)  # here
    else:
        mine, both = data(), data(2 * SMALL)
        last(comm.Iallgather(mine, both)).Wait()


@unmatched(2, [0, 1], says="with tag 2. Rank")
def wrong_tag(comm):
    if comm.rank == 0:
        comm.send("hello", 1, tag=1)  # here
    else:
        last(comm).recv(source=0, tag=2)


@unmatched(2, [0, 1], says="on the other one")
def wrong_communicator(comm):
    other = comm.Dup()
    other.Set_name("the other one")
    if comm.rank == 0:
        last(other).Send(data(LARGE), 1)
    else:
        last(comm).Recv(data(LARGE), 0)  # here


@unmatched(2, [0, 1])
def exchange_with_crossed_tags(comm):
    other = 1 - comm.rank
    last(comm).Sendrecv(data(), other, comm.rank, data(), other, comm.rank)  # here


@straggler(3, [1], held=[0, 2], says="in dawdle")
def one_rank_never_stops_computing(comm):
    def dawdle():
        last(time).sleep(3600)  # here

    if comm.rank == 1:
        dawdle()
    last(comm).Barrier()


@straggler(3, [2], held=[0, 1], gil=[2], says=" still computing ")
def chain_behind_a_rank_that_holds_the_gil(comm):
    if comm.rank == 2:
        last(ctypes.PyDLL(None)).sleep(3600)
    last(comm).Recv(data(), comm.rank + 1)  # here


if __name__ == "__main__":
    from mpi4py import MPI

    play_named(MPI.COMM_WORLD)
