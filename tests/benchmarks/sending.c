/* A burst of sends without the GIL, from `depth` more frames. */
#include <mpi.h>

__attribute__((noinline)) void send_burst(int count, int depth) {
    char data[8] = "";
    if (depth > 0) {
        send_burst(count, depth - 1);
        /* Keeps the call from becoming a jump. */
        __asm__ volatile("");
        return;
    }
    for (int i = 0; i < count; i++)
        MPI_Send(data, sizeof data, MPI_BYTE, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
}
