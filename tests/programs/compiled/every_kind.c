/* 2 ranks. Uses each thing whose number or layout depends on the ABI, and survives two errors. */
#include <mpi.h>
#include <stdio.h>

int main(void) {
    int rank, provided, words[8] = {0};
    MPI_Request requests[2];
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Send(words, 8, MPI_INT, MPI_PROC_NULL, 1, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, words, 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Send(words, 3, MPI_INT, 1, 5, MPI_COMM_WORLD);
        MPI_Send(words, 4, MPI_INT, 1, 6, MPI_COMM_WORLD);
    } else {
        MPI_Recv(words, 8, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(words, 1, MPI_INT, 0, 6, MPI_COMM_WORLD, &requests[0]);
        requests[1] = MPI_REQUEST_NULL;
        MPI_Waitall(2, requests, (MPI_Status[2]){{0}});
        MPI_Recv(words, -1, MPI_INT, MPI_PROC_NULL, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Comm ring;
    MPI_Cart_create(MPI_COMM_WORLD, 1, (int[]){2}, (int[]){1}, 0, &ring);
    MPI_Neighbor_alltoall(words, 1, MPI_INT, words + 4, 1, MPI_INT, ring);
    MPI_Comm_free(&ring);
    return MPI_Finalize();
}
