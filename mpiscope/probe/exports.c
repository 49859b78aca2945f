/* What the Python side of a rank calls, beside the exports that lie with their own subjects. */
#include "process/segment.h"
#include "recorder/prepare.h"

EXPORT const struct header *mpiscope_header(void) {
    return ensure_segment() ? probe.header : NULL;
}

EXPORT const char *mpiscope_libmpi(void) {
    return probe.boot->libmpi.path;
}

EXPORT uint64_t mpiscope_ticks(void) {
    return ticks();
}

/* Later calls count towards `context`. Gives the time, and the sums so far over all threads. */
EXPORT void mpiscope_enter_context(uint32_t context, uint64_t ticks_calls_and_mpi_ticks[3]) {
    uint64_t calls = 0, mpi_ticks = 0;
    const struct thread_area *area;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++) {
        calls += LOAD(area->made);
        mpi_ticks += LOAD(area->mpi_ticks);
    }
    STORE(probe.context, context);
    STORE(probe.header->context, context);
    ticks_calls_and_mpi_ticks[0] = ticks();
    ticks_calls_and_mpi_ticks[1] = calls;
    ticks_calls_and_mpi_ticks[2] = mpi_ticks;
}

/* For function pointers that were looked up before an attach, or during one. */
EXPORT const void *mpiscope_function(unsigned function, bool wrapper) {
    if (function >= FN_COUNT || probe.real[function] == NULL)
        return NULL;
    return (const void *)(wrapper ? functions[function].entry : probe.real[function]);
}
