/* 1,000 barriers. With a file's name, it first makes one and waits until that file exists. */
#include <mpi.h>
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    for (int i = 0; i < 1000; i++) {
        MPI_Barrier(MPI_COMM_SELF);
        while (i == 0 && argc > 1 && access(argv[1], F_OK) != 0)
            usleep(10000);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
