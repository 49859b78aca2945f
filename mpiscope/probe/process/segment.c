#include "process/segment.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* MADV_POPULATE_WRITE, which older headers lack. */
enum { POPULATE_WRITE = 23 };
enum { DEFAULT_RING = 1 << 17, SMALLEST_RING = 16, LARGEST_RING = 1 << 24 };

pthread_mutex_t segment_lock = PTHREAD_MUTEX_INITIALIZER;

/* The segment has no name, so nothing is left behind however the job ends. */
static struct descriptor memory = {-1};
static struct thread_area *areas[SEGMENT_MAX_AREAS];
static uint32_t area_count, ring_records;
static uint64_t area_bytes;

static void *extend(uint64_t offset, uint64_t bytes) {
    /* Passing the limit on file sizes would raise SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || offset + bytes > limit.rlim_cur ||
        !is_ours(&memory) || ftruncate(memory.number, (off_t)(offset + bytes)) != 0)
        return NULL;
    void *mapped =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.number, (off_t)offset);
    if (mapped == MAP_FAILED)
        return NULL;
    madvise(mapped, bytes, MADV_DONTDUMP);
    return mapped;
}

/* The relay may come too late to count them before this rank is one of them. */
static int64_t count_oom_kills(void) {
    FILE *counters = fopen("/proc/vmstat", "re");
    long count = -1;
    for (char line[128]; counters != NULL && count < 0 && fgets(line, sizeof line, counters);)
        count = strncmp(line, "oom_kill ", 9) == 0 ? strtol(line + 9, NULL, 10) : -1;
    if (counters != NULL)
        fclose(counters);
    return count;
}

const char *open_segment(void) {
    long wanted = probe.boot->ring_records > 0 ? probe.boot->ring_records : DEFAULT_RING;
    for (ring_records = SMALLEST_RING; ring_records < wanted && ring_records < LARGEST_RING;)
        ring_records *= 2;
    area_bytes = SEGMENT_RING_OFFSET + ring_records * sizeof(struct record);
    area_bytes = (area_bytes + SEGMENT_PAGE_BYTES - 1) & -SEGMENT_PAGE_BYTES;
    area_count = 0;

    memory = new_memory_file("mpiscope");
    struct header *header = extend(0, SEGMENT_AREAS_OFFSET);
    if (header == NULL) {
        abandon_segment();
        return report_no_segment() ? "" : "there is no shared memory for it; see ulimit -f and -v";
    }
    *header = (struct header){.magic = SEGMENT_MAGIC,
                              .version = SEGMENT_VERSION,
                              .generation = probe.boot->generation,
                              .rank = -1,
                              .thread_level = -1,
                              .area_bytes = area_bytes,
                              .sample_rate = (uint16_t)probe.boot->sample_rate,
                              .oom_kills = count_oom_kills(),
                              .start_ticks = ticks()};
    const char *problem = join_relay(&memory);
    if (problem != NULL) {
        munmap(header, SEGMENT_AREAS_OFFSET);
        abandon_segment();
        return problem;
    }
    STORE(probe.header, header);
    return NULL;
}

void abandon_segment(void) {
    drop_descriptor(&memory);
    forget_relay();
}

/* Replaces the mapping with private memory, since another thread may be writing to it. */
static void release(void *mapped, uint64_t bytes) {
    mmap(mapped, bytes, PROT_READ | PROT_WRITE,
         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void close_segment(void) {
    for (uint32_t i = 0; i < area_count; i++)
        release(areas[i], area_bytes);
    release(probe.header, SEGMENT_AREAS_OFFSET);
    leave_relay();
    drop_descriptor(&memory);
}

bool add_area(struct thread *thread) {
    struct thread_area *area =
        area_count < SEGMENT_MAX_AREAS
            ? extend(SEGMENT_AREAS_OFFSET + area_count * area_bytes, area_bytes)
            : NULL;
    if (area == NULL)
        return false;
    /* Further threads get smaller rings, to bound the memory of a program that has many. */
    bool smaller = area_count > 0 && probe.boot->ring_records <= 0;
    area->ring_records = smaller ? ring_records / 4 : ring_records;
    thread->area = area;
    thread->area_number = area_count;
    thread->ring_mask = area->ring_records - 1;
    thread->layers = (struct layer_counts *)((char *)area + SEGMENT_LAYERS_OFFSET);
    thread->slots = (struct slot *)((char *)area + SEGMENT_SLOTS_OFFSET);
    thread->ring = (struct record *)((char *)area + SEGMENT_RING_OFFSET);
    /* Faulting the first ring in at once costs a third of doing so page by page, during calls.
     * Older kernels refuse, and lose only that. */
    if (area_count == 0 && ring_records <= DEFAULT_RING)
        madvise(thread->ring, ring_records * sizeof(struct record), POPULATE_WRITE);
    areas[area_count++] = area;
    STORE(probe.header->areas, area_count);
    return true;
}

struct thread_area *area_at(uint32_t number) {
    return LOAD(probe.header) != NULL && number < LOAD(probe.header->areas) ? areas[number] : NULL;
}
