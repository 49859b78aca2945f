#include "mpit/recorder_items.h"

#include <dlfcn.h>
#include <errno.h>

#include "loader/libmpi.h"
#include "mpit/events.h"
#include "process/segment.h"

int recorder_listeners[RECORDER_EVENTS];

static mpiscope_event_type *types[RECORDER_EVENTS];
static int calls_source, changes_source, recording;
static unsigned long long min_call_ns;
static uint64_t first_ticks, first_ns, most_mpi_ticks;
static double most_fill;

static double measure_ticks_per_ns(void) {
    if (!probe.steady_counter)
        return 1;
    uint64_t elapsed_ns;
    while ((elapsed_ns = monotonic_ns() - first_ns) < 2000000)
        continue;
    return (double)(ticks() - first_ticks) / (double)elapsed_ns;
}

static void filter_stream(int on, unsigned long long shortest_ns) {
    double shortest = shortest_ns > 0 ? (double)shortest_ns * measure_ticks_per_ns() : 0;
    STORE(probe.min_ticks, on && shortest < 0x1p63 ? (uint64_t)shortest : UINT64_MAX);
}

static int accept_recording(void *data UNUSED, const void *value) {
    filter_stream(*(const int *)value, min_call_ns);
    return 0;
}

static int accept_min_call(void *data UNUSED, const void *value) {
    filter_stream(recording, *(const unsigned long long *)value);
    return 0;
}

/* Includes the call in flight, unless the thread keeps changing its counters during the read. */
static uint64_t ticks_in_mpi(const struct thread_area *area) {
    for (int attempt = 0; attempt < 8; attempt++) {
        uint64_t made = LOAD(area->made), depth = LOAD(area->depth);
        uint64_t sum = LOAD(area->mpi_ticks), start = LOAD(area->current.start);
        /* The call may have returned, and its thread not have added it up yet. */
        uint64_t end = LOAD(area->current.end), now = end > start ? end : ticks();
        if (LOAD(area->streamed) + LOAD(area->filtered) + depth == made && LOAD(area->made) == made)
            return sum + (depth > 0 && now > start ? now - start : 0);
    }
    return LOAD(area->mpi_ticks);
}

/* A timer must never fall, so its rate is fixed once and it is held at its highest. */
static double seconds_per_tick;

static void read_mpi_time(void *data UNUSED, void *value) {
    const struct thread_area *area;
    uint64_t sum = 0;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++)
        sum += ticks_in_mpi(area);
    most_mpi_ticks = sum > most_mpi_ticks ? sum : most_mpi_ticks;
    if (seconds_per_tick == 0)
        seconds_per_tick = 1e-9 / measure_ticks_per_ns();
    *(double *)value = (double)most_mpi_ticks * seconds_per_tick;
}

static void read_bytes(void *received, void *value) {
    const struct thread_area *area;
    unsigned long long sum = 0;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++) {
        const struct slot *slots = (const void *)((const char *)area + SEGMENT_SLOTS_OFFSET);
        for (const struct slot *slot = slots + LOAD(area->slots_used); slot-- > slots;)
            if ((slot->key & 0xffff) < SEGMENT_TRAFFIC)
                sum += received != NULL ? LOAD(slot->received_bytes) : LOAD(slot->sent_bytes);
    }
    *(unsigned long long *)value = sum;
}

static void read_pending(void *data UNUSED, void *value) {
    unsigned long long count = 0;
    for (uint32_t i = 0; LOAD(probe.header) != NULL && i < LOAD(probe.header->pending_used); i++) {
        const struct pending *pending = (struct pending *)segment_at(SEGMENT_PENDING_OFFSET) + i;
        /* Blocking receives and matched probes are in the table too, but have no request. */
        unsigned function = LOAD(pending->key) & 0xffff;
        count += LOAD(pending->operation.op) != OP_NONE && function != FN_Recv &&
                 function != FN_Sendrecv && function != FN_Sendrecv_replace &&
                 function != FN_Mprobe;
    }
    *(unsigned long long *)value = count;
}

static void read_fill(void *highest, void *value) {
    const struct thread_area *area;
    double fullest = 0;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++) {
        uint64_t tail = LOAD(area->tail), unread = LOAD(area->head) - tail;
        if (highest != NULL && LOAD(area->most_unread) > unread)
            unread = LOAD(area->most_unread);
        double fill = unread < area->ring_records ? (double)unread / area->ring_records : 1;
        fullest = fill > fullest ? fill : fullest;
    }
    most_fill = fullest > most_fill ? fullest : most_fill;
    *(double *)value = highest != NULL ? most_fill : fullest;
}

static void read_dropped(void *data UNUSED, void *value) {
    const struct thread_area *area;
    unsigned long long sum = 0;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++)
        sum += LOAD(area->dropped);
    *(unsigned long long *)value = sum;
}

static const mpiscope_cvar cvars[] = {
    {"mpiscope_recording", "Whether calls go to the stream. The totals stay exact either way.",
     MPISCOPE_INT, &recording, .choices = (const char *const[]){"off", "on", NULL},
     .accept = accept_recording},
    {"mpiscope_min_call_ns",
     "The shortest call that is kept in the stream. Shorter ones count in the totals only.",
     MPISCOPE_UNSIGNED, &min_call_ns, .accept = accept_min_call},
};

static const mpiscope_pvar pvars[] = {
    {"mpiscope_mpi_time", "Seconds in MPI calls, summed over threads, calls in flight included.",
     MPISCOPE_TIMER, MPISCOPE_DOUBLE, .read = read_mpi_time},
    {"mpiscope_sent_bytes", "Bytes that the program's calls have sent.", MPISCOPE_AGGREGATE,
     MPISCOPE_UNSIGNED, .read = read_bytes},
    {"mpiscope_received_bytes", "Bytes that the program's calls have received.", MPISCOPE_AGGREGATE,
     MPISCOPE_UNSIGNED, .read = read_bytes, .data = &recording},
    {"mpiscope_pending_requests", "Requests that are posted, and that no call has completed yet.",
     MPISCOPE_LEVEL, MPISCOPE_UNSIGNED, .read = read_pending},
    {"mpiscope_ring_fill", "The part of the fullest ring that the relay has not read yet.",
     MPISCOPE_PERCENTAGE, MPISCOPE_DOUBLE, .read = read_fill},
    {"mpiscope_ring_fill_max",
     "The highest that mpiscope_ring_fill has been. At 1, calls are lost.", MPISCOPE_HIGHWATERMARK,
     MPISCOPE_DOUBLE, .read = read_fill, .data = &most_fill},
    {"mpiscope_dropped_records", "Calls that a ring overwrote before the relay had read them.",
     MPISCOPE_COUNTER, MPISCOPE_UNSIGNED, .read = read_dropped},
};

#define FIELDS(...) ((const mpiscope_field[]){__VA_ARGS__, {NULL, MPISCOPE_INT}})

static const mpiscope_event events[RECORDER_EVENTS] = {
    {"mpiscope_message_sent", "A point-to-point send was posted. dest is a rank in the job.",
     MPISCOPE_MPI_RESTRICTED,
     FIELDS({"dest", MPISCOPE_INT}, {"tag", MPISCOPE_INT}, {"bytes", MPISCOPE_UNSIGNED})},
    {"mpiscope_collective_entered",
     "A collective was called. ordinal counts them on its communicator; root is -1 if it has none.",
     MPISCOPE_MPI_RESTRICTED,
     FIELDS({"ordinal", MPISCOPE_UNSIGNED}, {"size", MPISCOPE_INT}, {"root", MPISCOPE_INT})},
    {"mpiscope_communicator_created", "A communicator was made. rank is this process's rank in it.",
     MPISCOPE_MPI_RESTRICTED, FIELDS({"size", MPISCOPE_INT}, {"rank", MPISCOPE_INT})},
    {"mpiscope_pset_appeared",
     "A session's list has a new pset at index. session is -1 for mpiscope's own; size may be too.",
     MPISCOPE_NONE,
     FIELDS({"session", MPISCOPE_INT}, {"index", MPISCOPE_INT}, {"size", MPISCOPE_INT})},
    {"mpiscope_stack_changed", "The tool stack has changed, and has so many tools now.",
     MPISCOPE_NONE, FIELDS({"tools", MPISCOPE_INT})},
};

void add_recorder_items(void *(*find)(const char *)) {
    bind_constants(find);
    first_ticks = ticks();
    first_ns = monotonic_ns();
    recording = 1;
    most_fill = seconds_per_tick = 0;
    min_call_ns = most_mpi_ticks = 0;
    mpiscope_retire(RECORDER_NAME);
    mpiscope_provide_source(RECORDER_NAME, "mpiscope_calls",
                            "Inside the program's MPI calls. Demands MPI_RESTRICTED, and "
                            "THREAD_SAFE once a second thread has called MPI.",
                            &calls_source);
    mpiscope_provide_source(RECORDER_NAME, "mpiscope_changes",
                            "Outside MPI calls. Demands NONE, and THREAD_SAFE only of an event "
                            "that comes while another of this source is being delivered.",
                            &changes_source);
    for (size_t i = 0; i < sizeof cvars / sizeof *cvars; i++)
        mpiscope_provide_cvar(RECORDER_NAME, &cvars[i]);
    for (size_t i = 0; i < sizeof pvars / sizeof *pvars; i++)
        mpiscope_provide_pvar(RECORDER_NAME, &pvars[i]);
    for (int i = 0; i < RECORDER_EVENTS; i++)
        if (mpiscope_provide_event(RECORDER_NAME, &events[i], &types[i]) == MPI_SUCCESS)
            types[i]->counter = &recorder_listeners[i];
}

RARE void raise_recorder_event(enum recorder_event event, int64_t first, int64_t second,
                               int64_t third) {
    static int changes_under_way;
    const int64_t numbers[] = {first, second, third};
    mpiscope_value values[3];
    for (int i = 0; i < 3 && events[event].fields[i].name != NULL; i++) {
        if (events[event].fields[i].type == MPISCOPE_INT)
            values[i].as_int = (int)numbers[i];
        else
            values[i].as_unsigned = (unsigned long long)numbers[i];
    }
    /* A callback's MPI calls are not the program's. */
    int saved_errno = errno, internal = mpiscope_set_internal(INTERNAL_DIRECT);
    if (event < EVENT_PSET_APPEARED) {
        bool threaded = LOAD(probe.header->areas) > 1;
        mpiscope_T_raise_event(types[event], calls_source, threaded ? MPISCOPE_THREAD_SAFE : 0,
                               values);
    } else {
        bool overlaps = __atomic_fetch_add(&changes_under_way, 1, __ATOMIC_ACQ_REL) > 0;
        mpiscope_T_raise_event(types[event], changes_source, overlaps ? MPISCOPE_THREAD_SAFE : 0,
                               values);
        __atomic_fetch_sub(&changes_under_way, 1, __ATOMIC_ACQ_REL);
    }
    mpiscope_set_internal(internal);
    errno = saved_errno;
}

static void *unwatched_library;

static void *find_in_unwatched(const char *name) {
    return dlsym(unwatched_library, name);
}

/* Lets a process that is not watched list what a watched one has. `library` is from dlopen. */
EXPORT void mpiscope_start_unwatched(void *library) {
    unwatched_library = library;
    for (int i = 0; i < FN_COUNT; i++)
        probe.real[i] = (any_function *)dlsym(library, functions[i].name);
    struct object libmpi;
    if (object_at((const void *)REAL(Get_version), &libmpi))
        find_vendor(&libmpi, &probe.vendor);
    abi_bind(probe.vendor, find_in_unwatched);
    add_recorder_items(find_in_unwatched);
}
