#include <cstdio>
#include <mpi.h>

namespace ring {
template <typename Value> struct Link {
    __attribute__((noinline)) static Value pass_on(Value rank) {
        Value got = -1;
        MPI_Request request;
        MPI_Irecv(&got, 1, MPI_INT, 1 - rank, 7, MPI_COMM_WORLD, &request);
        for (int round = 0; round < 3; round++)
            MPI_Barrier(MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD); // again
        MPI_Send(&rank, 1, MPI_INT, 1 - rank, 7, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Allreduce(MPI_IN_PLACE, &got, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        return got;
    }
};
} // namespace ring

int main(int count, char **words) {
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int sum = ring::Link<int>::pass_on(rank);
    if (rank == 0)
        std::printf("%d\n", sum);
    MPI_Finalize();
}
