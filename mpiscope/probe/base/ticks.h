/* The node's cheapest clock that all of its processes share. */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* The kernel keeps time by the cycle counter only where it runs evenly and alike on every core. */
static inline bool counter_is_steady(void) {
#if defined(__x86_64__)
    char source[8] = "";
    int file = open("/sys/devices/system/clocksource/clocksource0/current_clocksource",
                    O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    bool steady = read(file, source, sizeof source - 1) > 0 && strcmp(source, "tsc\n") == 0;
    close(file);
    return steady;
#elif defined(__aarch64__)
    return true;
#else
#error "mpiscope supports x86-64 and aarch64."
#endif
}

static inline uint64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline uint64_t read_ticks(bool steady) {
    if (__builtin_expect(!steady, 0))
        return monotonic_ns();
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#endif
}
