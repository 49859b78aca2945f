#include "recorder/checks/ranges.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "recorder/checks/objects.h"
#include "recorder/datatypes.h"
#include "recorder/lock.h"
#include "recorder/sessions.h"

enum { MOST_RANGES = 1 << 16, MOST_EXTENT_BYTES = 1 << 28 };

static struct ranges *new_ranges(size_t room) {
    struct ranges *ranges = malloc(sizeof *ranges + room * sizeof *ranges->each);
    if (ranges != NULL)
        *ranges = (struct ranges){0};
    return ranges;
}

static size_t skip_bytes(const unsigned char *mask, size_t at, size_t end, uint64_t pattern) {
    for (uint64_t eight; at + 8 <= end && (memcpy(&eight, mask + at, 8), eight == pattern);)
        at += 8;
    while (at < end && mask[at] == (unsigned char)pattern)
        at++;
    return at;
}

static struct ranges *ranges_in_mask(const unsigned char *mask, size_t bytes, intptr_t first,
                                     uint64_t size) {
    struct ranges *ranges = new_ranges(size < MOST_RANGES ? size : MOST_RANGES);
    uint64_t covered = 0;
    for (size_t at = 0; ranges != NULL && (at = skip_bytes(mask, at, bytes, 0)) < bytes;) {
        size_t end = skip_bytes(mask, at + 1, bytes, UINT64_MAX);
        if (ranges->count == MOST_RANGES || ranges->count == size) {
            free(ranges);
            return NULL;
        }
        ranges->each[ranges->count++] = (struct range){first + (intptr_t)at, first + (intptr_t)end};
        covered += end - at;
        at = end;
    }
    if (ranges != NULL)
        ranges->overlap_themselves = covered < size;
    return ranges;
}

/* The library knows where the gaps are, whatever made the type: it unpacks ones over zeros. */
static struct ranges *ask_for_ranges(MPI_Datatype type, MPI_Count first, MPI_Count bytes,
                                     uint64_t size) {
    if (!world_is_up || bytes > MOST_EXTENT_BYTES || size > MOST_EXTENT_BYTES)
        return NULL;
    unsigned char *ones = malloc(size), *mask = calloc(1, (size_t)bytes);
    struct ranges *ranges = NULL;
    int position = 0;
    if (ones != NULL && mask != NULL &&
        REAL(Unpack)(memset(ones, 0xff, size), (int)size, &position,
                     (void *)((intptr_t)mask - first), 1, type, MPI_COMM_SELF) == MPI_SUCCESS)
        ranges = ranges_in_mask(mask, (size_t)bytes, first, size);
    /* Libraries copy only those bytes of a long double that have its value. */
    const char *types = sequence_text(sequence_of(type));
    if (ranges != NULL && (*types == '\0' || strstr(types, "LONG_DOUBLE") ||
                           strstr(types, "REAL16") || strstr(types, "COMPLEX32")))
        ranges->overlap_themselves = false;
    free(ones);
    free(mask);
    return ranges;
}

static int by_start(const void *one, const void *other) {
    intptr_t a = ((const struct range *)one)->start, b = ((const struct range *)other)->start;
    return (a > b) - (a < b);
}

static struct ranges *repeat(const struct range *element, size_t parts, intptr_t buffer,
                             size_t count, intptr_t extent) {
    struct ranges *all =
        count <= MOST_RANGES && parts * count - 1 < MOST_RANGES ? new_ranges(parts * count) : NULL;
    if (all == NULL)
        return NULL;
    struct range *next = all->each;
    for (size_t i = 0; i < count; i++, buffer += extent)
        for (size_t j = 0; j < parts; j++)
            *next++ = (struct range){buffer + element[j].start, buffer + element[j].end};
    if (count > 1 && extent < element[parts - 1].end - element[0].start)
        qsort(all->each, parts * count, sizeof *all->each, by_start);
    struct range *last = all->each;
    for (const struct range *each = last + 1; each < next; each++) {
        all->overlap_themselves |= each->start < last->end;
        if (each->start > last->end)
            *++last = *each;
        else if (each->end > last->end)
            last->end = each->end;
    }
    all->count = (size_t)(last - all->each) + 1;
    return all;
}

static struct ranges *repeat_all(const struct ranges *element, intptr_t buffer, size_t count,
                                 intptr_t extent) {
    struct ranges *all =
        element != NULL ? repeat(element->each, element->count, buffer, count, extent) : NULL;
    if (all != NULL)
        all->overlap_themselves |= element->overlap_themselves;
    return all;
}

static struct ranges *find_ranges(intptr_t buffer, size_t count, MPI_Datatype type, uint64_t size) {
    MPI_Count lower, extent, first, bytes;
    REAL(Type_get_extent_x)(type, &lower, &extent);
    REAL(Type_get_true_extent_x)(type, &first, &bytes);
    if ((uint64_t)bytes == size && extent == bytes)
        return repeat(&(struct range){first, first + bytes * (intptr_t)count}, 1, buffer, 1, 0);
    if ((uint64_t)bytes == size)
        return repeat(&(struct range){first, first + bytes}, 1, buffer, count, extent);
    lock_tables();
    struct live_object *made = find_type(type);
    bool is_known = made != NULL && made->ranges != NULL;
    struct ranges *all = is_known ? repeat_all(made->ranges, buffer, count, extent) : NULL;
    unlock_tables();
    /* One that we did not see made may not be committed. */
    if (is_known || (made == NULL && !is_predefined((uint64_t)type)))
        return all;
    struct ranges *element = ask_for_ranges(type, first, bytes, size);
    element = element != NULL ? element : new_ranges(0);
    all = repeat_all(element, buffer, count, extent);
    lock_tables();
    if ((made = find_type(type)) != NULL && made->ranges == NULL)
        made->ranges = element;
    else
        free(element);
    unlock_tables();
    return all;
}

bool check_type(const struct call *call, MPI_Datatype type) {
    lock_tables();
    const struct live_object *made = find_type(type);
    if (made != NULL && made->references == 0)
        report_fault(PROBLEM_FREED_TYPE, call->key, made->freed_key, 0, 0);
    else if (made != NULL && !made->is_committed)
        report_fault(PROBLEM_UNCOMMITTED_TYPE, call->key, made->made_key, 0, 0);
    bool is_usable = made == NULL || (made->references > 0 && made->is_committed);
    unlock_tables();
    return is_usable;
}

struct ranges *ranges_of(const struct call *call, const void *buffer, MPI_Count count,
                         MPI_Datatype type) {
    uint64_t size = count > 0 && check_type(call, type) ? bytes_of(1, type) : 0;
    if (size == 0)
        return NULL;
    int saved_errno = errno;
    struct ranges *ranges = find_ranges((intptr_t)buffer, (size_t)count, type, size);
    if (ranges == NULL)
        report_fault(PROBLEM_UNREAD, call->key, 0, 0, 0);
    errno = saved_errno;
    return ranges;
}

uint64_t shared_bytes(const struct ranges *one, const struct ranges *other) {
    if (end_of(one) <= start_of(other) || end_of(other) <= start_of(one))
        return 0;
    uint64_t shared = 0;
    const struct range *a = one->each, *b = other->each;
    while (a < one->each + one->count && b < other->each + other->count) {
        intptr_t start = a->start > b->start ? a->start : b->start;
        intptr_t end = a->end < b->end ? a->end : b->end;
        shared += end > start ? (uint64_t)(end - start) : 0;
        if (a->end < b->end)
            a++;
        else
            b++;
    }
    return shared;
}

bool is_mapped(const struct ranges *ranges) {
    int saved_errno = errno;
    intptr_t start = start_of(ranges) & -sysconf(_SC_PAGESIZE);
    /* With this flag it only looks. */
    bool mapped =
        syscall(SYS_msync, start, end_of(ranges) - start, MS_ASYNC) == 0 || errno != ENOMEM;
    errno = saved_errno;
    return mapped;
}

bool is_readable(const struct ranges *ranges) {
    int saved_errno = errno;
    char ends[2];
    struct iovec remote[] = {{(void *)start_of(ranges), 1}, {(void *)(end_of(ranges) - 1), 1}};
    bool has_ends =
        syscall(SYS_process_vm_readv, getpid(), &(struct iovec){ends, 2}, 1L, remote, 2L, 0L) == 2;
    errno = saved_errno;
    return has_ends && (end_of(ranges) - start_of(ranges) <= 4096 || is_mapped(ranges));
}

/* Each step can be undone, so a change to one word always shows. */
__attribute__((no_sanitize("address", "thread"))) uint64_t
checksum_of(const struct ranges *ranges) {
    uint64_t sums[4] = {0}, eight;
    for (size_t i = 0; i < ranges->count; i++) {
        const char *next = (const char *)ranges->each[i].start;
        const char *end = (const char *)ranges->each[i].end;
        for (; end - next >= 32; next += 32)
            for (int lane = 0; lane < 4; lane++)
                sums[lane] =
                    spread(sums[lane] + (__builtin_memcpy(&eight, next + 8 * lane, 8), eight));
        for (; end - next >= 8; next += 8)
            sums[0] = spread(sums[0] + (__builtin_memcpy(&eight, next, 8), eight));
        for (; next < end; next++)
            sums[1] = spread(sums[1] + (unsigned char)*next);
    }
    return hash_with(hash_with(hash_with(sums[0], sums[1]), sums[2]), sums[3]);
}
