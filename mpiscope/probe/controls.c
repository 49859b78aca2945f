/* What the Python side of a rank asks of the core. */
#include "attach.h"
#include "python/python.h"
#include "recorder/sites.h"
#include "segment.h"

EXPORT const struct header *mpiscope_header(void) {
    return ensure_segment() ? probe.header : NULL;
}

EXPORT const char *mpiscope_libmpi(void) {
    return probe.boot->libmpi.path;
}

EXPORT uint64_t mpiscope_ticks(void) {
    return ticks();
}

EXPORT void mpiscope_request_turn(void) {
    STORE(probe.turn_wanted, true);
    call_attention();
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

static void describe_status(const void *address, int64_t source_tag_and_bytes[3]) {
    const MPI_Status *status = address;
    source_tag_and_bytes[0] = status->MPI_SOURCE;
    source_tag_and_bytes[1] = status->MPI_TAG;
    source_tag_and_bytes[2] = (int64_t)abi_status_bytes(status);
}

const struct core core_for_python = {
    .functions = functions,
    .handle_bytes = sizeof(MPI_Comm),
    .status_ignore = MPI_STATUS_IGNORE,
    .name_site = name_site,
    .describe_status = describe_status,
};
