/* Steps until a file "stop" exists. While "block" does, rank 0 waits in MPI_Recv for rank 1. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, stop = 0, block, level;
    MPI_Comm turned;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &turned);
    MPI_Comm_set_name(turned, "turned \"round\"");
    while (!stop) {
        usleep(20000);
        stop = access("stop", F_OK) == 0;
        block = access("block", F_OK) == 0;
        MPI_Bcast(&stop, 1, MPI_INT, 0, MPI_COMM_WORLD);
        MPI_Bcast(&block, 1, MPI_INT, 0, MPI_COMM_WORLD);
        while (block && rank == 1 && access("block", F_OK) == 0)
            usleep(20000);
        if (block && rank == 1)
            MPI_Send(&rank, 1, MPI_INT, 0, 5, MPI_COMM_WORLD);
        else if (block)
            MPI_Recv(&block, 1, MPI_INT, 1, 5, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Comm_free(&turned);
    MPI_Query_thread(&level);
    printf("%d", level == MPI_THREAD_SINGLE);
    return MPI_Finalize();
}
