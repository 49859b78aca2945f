/* The loop of sample_error_rank.py, compiled. */
#include <time.h>

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Not a function, whose lines would be the innermost. */
#define SPIN_UNTIL(end_ns)                                                                         \
    for (struct timespec now = {0}; now.tv_sec * 1000000000 + now.tv_nsec < (end_ns);)             \
    clock_gettime(CLOCK_MONOTONIC, &now)

__attribute__((noipa)) static void compute(long until_ns) {
    SPIN_UNTIL(until_ns);
}

__attribute__((noipa)) static void rest(long until_ns) {
    SPIN_UNTIL(until_ns);
}

long loop(long period_ns, long total_ns) {
    long spent_ns = 0, start_ns = now_ns();
    for (long turn_ns = start_ns; turn_ns < start_ns + total_ns; turn_ns += period_ns) {
        long before_ns = now_ns();
        compute(turn_ns + period_ns * 3 / 10);
        spent_ns += now_ns() - before_ns;
        rest(turn_ns + period_ns);
    }
    return spent_ns;
}
