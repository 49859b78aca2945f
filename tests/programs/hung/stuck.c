/* Rank 0 receives what nobody sends, and the others wait for it. */
#include <mpi.h>
#include <stdio.h>

static void exchange(int rank) {
    int value;
    if (rank == 0)
        MPI_Recv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank;
    char ready[4096];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    snprintf(ready, sizeof ready, "%s/%d", argv[1], rank);
    fclose(fopen(ready, "w"));
    exchange(rank);
    MPI_Finalize();
    return 0;
}
