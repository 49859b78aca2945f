/* A burst of sends without the GIL. */
#include <mpi.h>

void send_burst(int count) {
    char data[8] = "";
    for (int i = 0; i < count; i++)
        MPI_Send(data, sizeof data, MPI_BYTE, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
}
