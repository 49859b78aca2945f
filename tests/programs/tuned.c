/* A program whose speed the tuner can change. It reads one cvar's variable, which its first
 * argument names: 1 is fast, 2 crashes, 3 hangs, and all else is slow. */
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    const char *text = getenv(argv[1]);
    int value = text ? atoi(text) : 0, rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (value == 2 && rank == 1)
        abort();
    if (value == 3)
        MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    usleep(value == 1 ? 20000 : 400000);
    MPI_Finalize();
}
