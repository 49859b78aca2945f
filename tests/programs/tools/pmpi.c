/* An ordinary PMPI library, which knows nothing of mpiscope or of large counts. */
#include <mpi.h>

#include "trace.h"

#ifdef INIT
int MPI_Init(int *argc, char ***argv) {
    char text[64];
    snprintf(text, sizeof text, "Init=%d", *argc);
    trace(NAME, text);
    return PMPI_Init(argc, argv);
}
#endif

int MPI_Barrier(MPI_Comm comm) {
    trace(NAME, "Barrier");
    return PMPI_Barrier(comm);
}

int MPI_Send(const void *buf, int count, MPI_Datatype type, int dest, int tag, MPI_Comm comm) {
    trace(NAME, "Send");
    return PMPI_Send(buf, count, type, dest, tag, comm);
}

int MPI_Ialltoallv(const void *sendbuf, const int sendcounts[], const int sdispls[],
                   MPI_Datatype sendtype, void *recvbuf, const int recvcounts[],
                   const int rdispls[], MPI_Datatype recvtype, MPI_Comm comm,
                   MPI_Request *request) {
    char text[64];
    snprintf(text, sizeof text, "Ialltoallv=%d+%d", sendcounts[0], sendcounts[1]);
    trace(NAME, text);
    return PMPI_Ialltoallv(sendbuf, sendcounts, sdispls, sendtype, recvbuf, recvcounts, rdispls,
                           recvtype, comm, request);
}

int MPI_Get_count(const MPI_Status *status, MPI_Datatype type, int *count) {
    trace(NAME, "Get_count");
    return PMPI_Get_count(status, type, count);
}
