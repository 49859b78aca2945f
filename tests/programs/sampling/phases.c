/* Computes, sleeps and reads until the file argv[1] exists. Then it only waits for a new thread. */
#include <math.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define KEPT __attribute__((noinline))

static volatile double sum;

static int compare(const void *one, const void *other) {
    for (int i = 0; i < 2000; i++)
        sum += i;
    return *(const int *)one - *(const int *)other;
}

KEPT static void sort(void) {
    int numbers[300] = {0};
    qsort(numbers, 300, sizeof *numbers, compare);
}

KEPT static void compute(void) {
    for (int i = 0; i < 1000000; i++)
        sum += sin(i);
}

KEPT static void nap(int size) {
    volatile char room[size];
    room[0] = 1;
    usleep(20000);
    sum += room[0];
}

KEPT static void *work_forever(void *unused) {
    for (;;)
        compute();
    return unused;
}

KEPT static void wait_for_rank_0(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    sum++;
}

int main(int argc, char **argv) {
    int rank;
    pthread_t thread;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    while (rank == 0 && access(argv[1], F_OK) != 0) {
        sort();
        compute();
        nap(1000 * argc);
    }
    if (rank == 0) {
        pthread_create(&thread, NULL, work_forever, NULL);
        pthread_join(thread, NULL);
    }
    wait_for_rank_0();
    return MPI_Finalize();
}
