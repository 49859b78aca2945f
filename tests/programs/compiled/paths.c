/* Reaches one barrier by paths whose frames vary in size, and leave old return addresses behind. */
#include <mpi.h>
#include <stdlib.h>

#define FUNCTION __attribute__((noinline, noclone)) static void
/* Keeps an array, and the call before it from becoming a jump. */
#define KEEP(value) __asm__ volatile("" : : "r"(value) : "memory")

FUNCTION meet(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    KEEP(0);
}

FUNCTION varying(int bytes) {
    char array[bytes];
    KEEP(array);
    meet();
    KEEP(array);
}

FUNCTION aligned(int bytes) {
    char array[bytes], fixed[64] __attribute__((aligned(64)));
    KEEP(fixed);
    varying(16);
    KEEP(array);
}

FUNCTION longer(int bytes) {
    char fixed[128];
    varying(bytes);
    KEEP(fixed);
}

FUNCTION descend(int depth) {
    if (depth > 0)
        descend(depth - 1);
    else
        meet();
    KEEP(0);
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    /* With some size, `varying` alone is as large as it was together with `longer`. The line of
     * `main` is the same, so then only the frame pointer tells the two stacks apart. */
    static void (*volatile const ways[])(int) = {longer, longer, varying};
    for (volatile int turn = 0; turn < 3 * 32; turn++)
        ways[turn % 3](turn % 3 == 2 ? 16 + turn / 3 * 16 : 16);
    for (int bytes = 1; bytes <= 100; bytes++)
        aligned(bytes);
    descend(1000);
    MPI_Finalize();
    return 0;
}
