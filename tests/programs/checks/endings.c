/* 2 ranks. Rank 1 ends as its argument says. A comment names each line that a finding must name. */
#include <mpi.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *wanted;
static int *volatile nowhere;
static sigjmp_buf recovery;

static int is(const char *name) {
    return strcmp(wanted, name) == 0;
}

static __attribute__((noinline)) void write_nowhere(void) {
    *nowhere = 1; /* segfault */
}

static __attribute__((noinline)) int descend(int depth) {
    volatile char room[1000];
    return depth < 0 ? 0 : (room[0] = 1, descend(depth + 1) + room[0]);
}

static void say_and_leave(int number, siginfo_t *info, void *context) {
    if (is("recovered"))
        siglongjmp(recovery, 1);
    if (info->si_addr == NULL && info->si_code == SEGV_MAPERR)
        (void)!write(1, "handled\n", 8);
    _exit(9);
}

static void *call_from_thread(void *unused) {
    int size;
    MPI_Comm_size(MPI_COMM_WORLD, &size); /* thread */
    return NULL;
}

static __attribute__((noinline)) void post_local(MPI_Request *request) {
    int local[2000] = {0};
    MPI_Isend(local, 1, MPI_INT, 0, 2, MPI_COMM_WORLD, request); /* out of scope */
}

/* Faults that a program survives. */
static void misuse(int rank) {
    int room[8];
    MPI_Request request;
    MPI_Status status;
    if (rank == 0) {
        for (int tag = 0; tag < 3; tag++)
            MPI_Recv(room, 800, MPI_INT, 1, tag, MPI_COMM_WORLD, &status); /* beyond its frame */
        return;
    }
    int *block = calloc(3, sizeof *block);
    MPI_Send(block, 4, MPI_INT, 0, 0, MPI_COMM_WORLD);            /* short */
    MPI_Isend(block, 3, MPI_INT, 0, 1, MPI_COMM_WORLD, &request); /* freed: sent */
    free(block);                                                  /* freed: released */
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    post_local(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    pthread_t thread;
    pthread_create(&thread, NULL, call_from_thread, NULL);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    int rank = 0, word = 0;
    wanted = argv[1];
    if (is("handled") || is("recovered"))
        sigaction(SIGSEGV,
                  &(struct sigaction){.sa_sigaction = say_and_leave, .sa_flags = SA_SIGINFO}, NULL);
    if (is("early"))
        MPI_Barrier(MPI_COMM_WORLD); /* early */
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (is("misuse"))
        misuse(rank);
    if (is("unfinalized"))
        return 0;
    if (is("truncated") && rank == 0)
        MPI_Send(&(double){1}, 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD); /* truncated: sent */
    if (is("truncated") && rank == 1) {
        usleep(200000);
        MPI_Recv(&word, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* truncated */
    }
    if (rank == 1) {
        if (is("segfault") || is("handled") || (is("recovered") && !sigsetjmp(recovery, 1)))
            write_nowhere(); /* segfault: caller */
        if (is("overflow"))
            descend(0);
        if (is("inside"))
            MPI_Send((void *)4096, 3, MPI_INT, 0, 5, MPI_COMM_WORLD); /* inside */
        if (is("abort"))
            MPI_Abort(MPI_COMM_WORLD, 42); /* abort */
        if (is("fatal"))
            MPI_Send(&word, -2, MPI_INT, 0, 0, MPI_COMM_WORLD); /* fatal */
        if (is("exit"))
            exit(3); /* exit */
        if (is("killed"))
            raise(SIGKILL);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    if (is("late") && rank == 1)
        MPI_Barrier(MPI_COMM_WORLD); /* late */
    return 0;
}
