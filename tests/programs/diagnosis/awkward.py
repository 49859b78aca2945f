"""Correct programs that look stuck until the file `release` is made. Only those marked so may be
suspected. A thread that waits for the file outside MPI says so with `last`.
"""

import ctypes
import os
import subprocess
import sys
import threading
from unittest import mock

from stage import case, last, make_way, play_named, wait_for_file

UNTIL_RELEASED = "until [ -e release ]; do sleep 0.1; done"
LARGE = 1 << 20


def data(size=8):
    return bytearray(size)


def is_mpich():
    return MPI.get_vendor()[0] == "MPICH"


def slow(comm, rank):
    if comm.rank == rank:
        last(wait_for_file)("release")
    make_way()


@case(2)
def late_sender(comm):
    slow(comm, 0)
    comm.Send(data(), 1) if comm.rank == 0 else comm.Recv(data(), 0)


@case(2)
def late_receiver_of_a_large_message(comm):
    slow(comm, 1)
    comm.Send(data(LARGE), 1) if comm.rank == 0 else comm.Recv(data(LARGE), 0)


@case(3)
def wildcard_that_a_third_rank_answers(comm):
    slow(comm, 2)
    if comm.rank == 0:
        comm.Recv(data(), MPI.ANY_SOURCE)
        comm.Send(data(), 1)
    else:
        comm.Recv(data(), 0) if comm.rank == 1 else comm.Send(data(), 0)


@case(3)
def waitany_with_one_source_finished(comm):
    slow(comm, 2)
    if comm.rank == 0:
        requests = [comm.Irecv(data(), source) for source in (1, 2)]
        MPI.Request.Waitany(requests)
        requests[0].Cancel()
        requests[0].Wait()
    elif comm.rank == 2:
        comm.Send(data(), 0)


@case(2)
def messages_received_in_another_order(comm):
    if comm.rank == 0:
        first = comm.Isend(data(), 1, tag=1)
        slow(comm, 0)
        comm.Send(data(), 1, tag=2)
        first.Wait()
    else:
        make_way()
        comm.Recv(data(), 0, tag=2)
        comm.Recv(data(), 0, tag=1)


@case(3)
def root_runs_ahead_and_finishes(comm):
    slow(comm, 2)
    comm.Bcast(data(), root=0)
    comm.Reduce(data(), data(), MPI.BOR, root=1)


@case(2)
def nonblocking_collectives_completed_in_another_order(comm):
    slow(comm, 1)
    sums = data()
    requests = [comm.Ibarrier(), comm.Iallreduce(MPI.IN_PLACE, sums, MPI.BOR)]
    requests[comm.rank].Wait()
    requests[1 - comm.rank].Wait()


@case(2)
def sender_that_stays_outside_mpi(comm):
    strided = MPI.BYTE.Create_vector(LARGE // 2, 1, 2).Commit()
    if comm.rank == 0:
        request = comm.Isend([data(LARGE), 1, strided], 1)
        slow(comm, 0)
        request.Wait()
    else:
        make_way()
        comm.Recv([data(LARGE), 1, strided], 0)


@case(2)
def work_between_polls(comm):
    request = comm.Irecv(data(), 1 - comm.rank)
    last(polls=True)
    while not request.Test() and not os.path.exists("release"):
        sum(range(500_000))
    comm.Send(data(), 1 - comm.rank)
    request.Wait()


@case(2, suspect=True)
def polling_with_a_timeout(comm):
    last(polls=True)
    while not comm.Iprobe(1 - comm.rank) and not os.path.exists("release"):
        pass


@case(2, suspect=True)
def thread_that_sends_later(comm):
    def send():
        wait_for_file("release")
        comm.Send(data(), 1 - comm.rank)

    threading.Thread(target=send).start()
    make_way()
    comm.Recv(data(), 1 - comm.rank)


@case(2, suspect=True)
def native_thread_that_calls_back_later(comm):
    libc = ctypes.CDLL(None)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def send(_):
        libc.system(UNTIL_RELEASED.encode())
        comm.Send(data(), 1 - comm.rank)

    thread = ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, send, None)
    make_way()
    comm.Recv(data(), 1 - comm.rank)
    libc.pthread_join(thread, None)


@case(2)
def listener_thread_while_the_main_thread_works(comm):
    make_way()
    listener = threading.Thread(target=comm.Recv, args=(data(), 1 - comm.rank))
    listener.start()
    wait_for_file("release")
    comm.Send(data(), 1 - comm.rank)
    listener.join()


@case(2)
def rank_stopped_inside_a_matched_call(comm):
    if comm.rank == 0:
        pid = os.getpid()
        pause = f"sleep 0.3; kill -STOP {pid}; touch stopped; {UNTIL_RELEASED}; kill -CONT {pid}"
        last(polls=True)
        with subprocess.Popen(["sh", "-c", pause]):
            comm.Sendrecv_replace(data(LARGE), 1, source=1)
            comm.Barrier()
    else:
        wait_for_file("stopped")
        make_way()
        comm.Sendrecv_replace(data(LARGE), 0, source=0)
        comm.Barrier()


@case(2)
def slow_rank_that_holds_the_gil(comm):
    if comm.rank == 0:
        last(ctypes.PyDLL(None)).system(UNTIL_RELEASED.encode())
    make_way()
    comm.Barrier()


@case(2)
def long_wait_after_more_calls_than_the_ring_holds(comm):
    for _ in range(1000):
        comm.Sendrecv(data(), comm.rank, 0, data(), comm.rank, 0)
    slow(comm, 1)
    comm.allreduce(1)


@case(3)
def eager_send_in_a_waitall_that_waits_for_another(comm):
    slow(comm, 2)
    if comm.rank == 0:
        MPI.Request.Waitall([comm.Isend(data(), 1, tag=1), comm.Irecv(data(), 2)])
        comm.Send(data(), 1, tag=2)
    elif comm.rank == 1:
        comm.Recv(data(), 0, tag=2)
        comm.Recv(data(), 0, tag=1)
    else:
        comm.Send(data(), 0)


@case(2)
def fence_with_a_slow_rank(comm):
    window = MPI.Win.Allocate(8, comm=comm)
    slow(comm, 1)
    window.Fence()
    window.Free()


@case(2)
def matched_probe_received_late(comm):
    if comm.rank == 0:
        make_way()
        comm.Send(data(LARGE), 1)
        comm.Barrier()
    else:
        message = comm.Mprobe(0)
        slow(comm, 1)
        message.Recv(data(LARGE))
        comm.Barrier()


@case(4, suspect=True)
def senders_that_free_the_communicator_while_another_is_slow(comm):
    work = comm.Dup()
    slow(comm, 3)
    if comm.rank == 0:
        MPI.Request.Waitall([work.Irecv(data(), source) for source in (1, 2, 3)])
    else:
        work.Send(data(), 0)
    work.Free()
    # The probe does not keep the counts of so many.
    for _ in range(300 if comm.rank == 2 else 0):
        MPI.COMM_SELF.Dup().Free()
    comm.Barrier()


@case(3, suspect=True)
def sends_from_callbacks_of_finalize(comm):
    def send(*_):
        last(wait_for_file)("release")
        comm.Send(data(), 0)

    make_way()
    if comm.rank == 0:
        MPI.Request.Waitall([comm.Irecv(data(), source) for source in (1, 2)])
        return
    # Only MPICH runs the callbacks of MPI_COMM_WORLD while they can still communicate.
    owner = MPI.COMM_WORLD if comm.rank == 2 and is_mpich() else MPI.COMM_SELF
    owner.Set_attr(MPI.Comm.Create_keyval(delete_fn=send), None)
    MPI.Finalize()


@case(3, suspect=True)
def alltoallv_that_needs_only_the_slow_rank(comm):
    counts = [8, 0, 8] if comm.rank != 1 else [0, 0, 0]
    # Not every library lets a rank leave without those with which it exchanges nothing.
    if comm.rank == 1 and is_mpich():
        make_way()
        comm.Recv(data(), 0)
    slow(comm, 2)
    comm.Alltoallv([data(16), counts], [data(16), counts])
    if comm.rank == 0 and is_mpich():
        comm.Send(data(), 1)


@case(2, suspect=True)
def background_job_that_sends_later(comm):
    def send():
        wait_for_file("release")
        comm.Send(data(), 1)

    if comm.rank == 0:
        from IPython.lib import backgroundjobs

        # A job takes the formatting of its tracebacks from the shell, and here is none.
        with mock.patch.object(backgroundjobs, "get_ipython"):
            backgroundjobs.BackgroundJobManager().new(send)
    make_way()
    comm.Recv(data(), 1 - comm.rank)
    if comm.rank == 1:
        comm.Send(data(), 0)


@case(2)
def waitany_with_a_generalized_request(comm):
    make_way()
    if comm.rank == 0:
        own, receive = MPI.Grequest.Start(), comm.Irecv(data(), 1)
        threading.Thread(target=lambda: (wait_for_file("release"), own.Complete())).start()
        MPI.Request.Waitany([own, receive])
        comm.Send(data(), 1)
        receive.Wait()
    else:
        comm.Recv(data(), 0)
        comm.Send(data(), 0)


@case(2)
def early_exit_with_nothing_owed(comm):
    if comm.rank == 0:
        sys.exit()
    slow(comm, 1)


if __name__ == "__main__":
    from mpi4py import MPI

    play_named(MPI.COMM_WORLD)
