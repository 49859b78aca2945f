/* Numbers for the sites: the lines that call MPI. Site 0 is the unknown one. */
#include <pthread.h>
#include <stdlib.h>

#include "loader/bindings.h"
#include "process/segment.h"
#include "recorder/slots.h"

enum { CACHED_ADDRESSES = 1024 };

static pthread_mutex_t naming = PTHREAD_MUTEX_INITIALIZER;
static struct map sites, labels;

void reset_sites(void) {
    map_clear(&sites);
    for (size_t i = 0; i < labels.capacity; i++)
        free(labels.entries[i].value);
    map_clear(&labels);
}

/* Notes a site unless it is known. The caller holds the lock. */
static uint32_t define_site(uint64_t key, struct note *note) {
    uint32_t site = (uint32_t)(uintptr_t)map_get(&sites, key);
    if (site != 0 || sites.count + 1 >= SEGMENT_MAX_SITES) {
        free(note->text);
    } else {
        note_number(note, "site", (int64_t)sites.count + 1);
        if (send_note(note, false) && map_put(&sites, key, (void *)(sites.count + 1)))
            site = (uint32_t)sites.count;
    }
    if (site == 0)
        count_loss(LOST_SITES);
    return site;
}

/* The path of the compiled code that a call returns to, past any bindings. */
static const char *calling_object(const void *address) {
    struct object object;
    struct binding_frame frames[MAX_BINDING_FRAMES];
    int count;
    if (object_at(address, &object) && is_binding(&object))
        address = unwind_bindings(address, frames, &count);
    return object_at(address, &object) ? object.path : "";
}

uint32_t name_site(const char *file, int line, const char *caller, const char *package_file,
                   const void *address) {
    const char *via = package_file != NULL ? package_file : calling_object(address);
    pthread_mutex_lock(&naming);
    const char *label = map_get(&labels, hash_text(file));
    struct note note = begin_note("site");
    note_text(&note, "file", file);
    note_text(&note, "label", label);
    note_number(&note, "line", line);
    note_text(&note, "caller", caller);
    note_text(&note, "via", via);
    uint64_t key = hash_with(hash_with(hash_text(file), hash_text(label)), hash_text(caller));
    uint32_t site = define_site(hash_with(hash_with(key, hash_text(via)), (uint64_t)line), &note);
    pthread_mutex_unlock(&naming);
    return site;
}

static RARE uint32_t name_address(const void *address) {
    struct object object;
    if (!object_at(address, &object))
        return 0;
    uint64_t offset = (uintptr_t)address - object.base;
    struct note note = begin_note("site");
    char *path = realpath(object.path[0] != '\0' ? object.path : "/proc/self/exe", NULL);
    note_text(&note, "object", path != NULL ? path : object.path);
    free(path);
    note_number(&note, "offset", (int64_t)offset);
    pthread_mutex_lock(&naming);
    uint32_t site = define_site(hash_with(hash_text(object.path), offset), &note);
    pthread_mutex_unlock(&naming);
    return site;
}

/* A return address: into the program, or into a binding, whose caller is the site. */
struct cached {
    const void *address;
    uint32_t site;
    /* For a binding: the words on the stack from the last return address to its own. */
    int32_t distance;
};

enum { NOT_A_BINDING = 0, MUST_UNWIND = -1 };

static inline struct cached *place_of(struct cached *cache, const void *address) {
    return &cache[spread((uintptr_t)address) % CACHED_ADDRESSES];
}

static RARE uint32_t learn_site(struct cached *cache, const void *address,
                                const void *const *stack) {
    struct object object;
    if (object_at(address, &object) && is_binding(&object)) {
        struct binding_frame frames[MAX_BINDING_FRAMES];
        int count;
        const void *program = unwind_bindings(address, frames, &count);
        for (int i = 0; i < count; i++) {
            const void *const *next = frames[i].return_place;
            int32_t distance = stack != NULL && next != NULL ? next - stack : MUST_UNWIND;
            *place_of(cache, frames[i].address) = (struct cached){frames[i].address, 0, distance};
            stack = next;
        }
        address = program != NULL ? program : address;
    }
    struct cached *entry = place_of(cache, address);
    if (entry->address != address)
        *entry = (struct cached){address, name_address(address), NOT_A_BINDING};
    return entry->site;
}

/* Unwinding takes microseconds, so it is done once. A call in a binding always leads to the same
 * wrapper, and so lies at the same distance from this function's frame. */
NOINLINE uint32_t native_site(struct thread *thread, const void *address) {
    struct cached *cache = thread->native_sites;
    if (cache == NULL &&
        (cache = thread->native_sites = calloc(CACHED_ADDRESSES, sizeof *cache)) == NULL)
        return 0;
    const void *const *frame = __builtin_frame_address(0), *const *stack = frame;
    for (const void *next = address;;) {
        const struct cached *entry = place_of(cache, next);
        if (entry->address != next || entry->distance == MUST_UNWIND)
            return learn_site(cache, address, frame);
        if (entry->distance == NOT_A_BINDING)
            return entry->site;
        stack += entry->distance;
        next = *stack;
    }
}

/* Sites in `file` that are named from now on show as `label`. */
EXPORT void mpiscope_label_source(const char *file, const char *label) {
    char *copy = strdup(label);
    pthread_mutex_lock(&naming);
    free(map_take(&labels, hash_text(file)));
    if (copy != NULL && !map_put(&labels, hash_text(file), copy))
        free(copy);
    pthread_mutex_unlock(&naming);
}
