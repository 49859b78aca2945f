/* A tool whose reserved rank adds ten for each MPI_Allreduce. With the option `sleeps`,
 * it never returns, and with `crashes` it aborts. */
#include <mpiscope_tool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static MPISCOPE_HOOK_Allreduce(report) {
    MPI_Send(&(int){10}, 1, MPI_INT, 0, 0, mpiscope_tool_comm(tool));
    return MPISCOPE_NEXT(tool, Allreduce)(sendbuf, recvbuf, count, datatype, op, comm);
}

static void serve(mpiscope_tool *tool, MPI_Comm comm) {
    int number, sum = 0;
    MPI_Request request;
    if (mpiscope_option(tool, "crashes") != NULL) {
        MPI_Probe(MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
        abort();
    }
    while (mpiscope_option(tool, "sleeps") != NULL)
        sleep(1);
    while (MPI_Irecv(&number, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &request) == MPI_SUCCESS &&
           MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS)
        sum += number;
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    fprintf(stderr, "served %d\n", sum);
}

static int init(mpiscope_tool *tool) {
    mpiscope_serve(tool, serve);
    return MPISCOPE_INTERCEPT(tool, Allreduce, report);
}

MPISCOPE_TOOL("summing", init)
