#include "recorder/slots.h"

#include <stdlib.h>

#include "loader/objects.h"
#include "recorder/native_path.h"
#include "recorder/sites.h"

/* Kept free for the totals of calls whose own slot no longer fits: one for each function. */
enum { RESERVED_SLOTS = 1024 };
_Static_assert(FN_COUNT + 65 < RESERVED_SLOTS, "one slot for each function and size class");
/* The later slots are for lines without their paths. */
enum { SLOTS_FOR_PATHS = SEGMENT_MAX_SLOTS / 2, MAX_SHORTCUT_BYTES = 4 << 20 };

static RARE struct slot *add_slot(struct thread *thread, uint64_t key, uint16_t *place) {
    uint32_t used = thread->area->slots_used;
    uint64_t fallback = (key & 0xffff) | SEGMENT_UNKNOWN_CONTEXT << 16;
    if (used >= SEGMENT_MAX_SLOTS - RESERVED_SLOTS && key != fallback) {
        count_loss(LOST_TOTALS);
        return find_slot(thread, fallback);
    }
    thread->slots[used] = (struct slot){.key = key, .check = key};
    STORE(thread->area->slots_used, used + 1);
    *place = (uint16_t)(used + 1);
    return &thread->slots[used];
}

static inline uint16_t *place_of(struct thread *thread, uint64_t key) {
    for (uint64_t i = spread(key);; i++) {
        uint16_t *place = &thread->slot_index[i % (2 * SEGMENT_MAX_SLOTS)];
        if (UNLIKELY(*place == 0) || LIKELY(thread->slots[*place - 1].key == key))
            return place;
    }
}

struct slot *find_slot(struct thread *thread, uint64_t key) {
    uint16_t *place = place_of(thread, key);
    return LIKELY(*place != 0) ? &thread->slots[*place - 1] : add_slot(thread, key, place);
}

static inline uint64_t slot_key(uint64_t conditions, uint32_t site) {
    return functions[conditions & 0xffff].plain | (conditions & 0xffff0000) | (uint64_t)site << 32;
}

struct path_cache {
    struct map shortcuts, native_frames;
    void *python_frames;
    size_t shortcut_bytes;
    uint32_t code_epoch;
    bool has_seen_state;
    const void *lasting_state;
    struct call_path path;
};

static RARE void forget_shortcuts(struct thread *thread, uint32_t code_epoch) {
    struct path_cache *cache = thread->path_cache;
    for (size_t i = 0; i < cache->shortcuts.capacity; i++)
        free(cache->shortcuts.entries[i].value);
    map_clear(&cache->shortcuts);
    cache->shortcut_bytes = 0;
    cache->code_epoch = code_epoch;
    thread->last_shortcut = NULL;
}

/* Only the main thread's state is never freed: it lies in the interpreter's own data. */
static RARE void see_state(struct path_cache *cache, const void *state) {
    struct object object;
    cache->lasting_state = object_at(state, &object) ? state : NULL;
    cache->has_seen_state = true;
}

static void read_path(struct path_cache *cache, const void *state, const void *caller,
                      const void *wrapper_frame) {
    struct call_path *path = &cache->path;
    memset(path, 0, offsetof(struct call_path, python));
    path->python.count = path->native.count = path->check_count = 0;
    path->is_known = true;
    if (state != NULL) {
        if (UNLIKELY(!cache->has_seen_state))
            see_state(cache, state);
        probe.python->read_path(path, &cache->python_frames, state);
    }
    bool in_python = probe.is_python_program || path->has_line;
    read_native_path(path, &cache->native_frames, caller, wrapper_frame, in_python);
    path->is_known &= path->check_count > 0;
    if (!path->is_known)
        path->check_count = 0;
    for (; path->check_count % CHECKS_AT_ONCE != 0; path->check_count++)
        path->checks[path->check_count] = path->checks[path->check_count - 1];
}

RARE uint32_t site_of_line(struct thread *thread, const void *caller) {
    if (thread->path_cache == NULL)
        return 0;
    read_path(thread->path_cache, probe.python != NULL ? probe.python->state() : NULL, caller,
              NULL);
    return name_site(&thread->path_cache->path, false);
}

/* NULL if there is no memory. */
static RARE struct shortcut *add_shortcut(struct thread *thread, uint64_t hash,
                                          uint64_t conditions) {
    struct path_cache *cache = thread->path_cache;
    const struct call_path *path = &cache->path;
    size_t bytes = sizeof(struct shortcut) + path->check_count * sizeof(struct check);
    struct shortcut *shortcut = malloc(bytes);
    if (shortcut == NULL || !map_put(&cache->shortcuts, hash, shortcut)) {
        free(shortcut);
        return NULL;
    }
    cache->shortcut_bytes += bytes;
    bool has_frames = path->python.count + path->native.count > 0;
    uint32_t site = path->is_known && has_frames ? name_site(path, true) : 0;
    if (thread->area->slots_used >= SLOTS_FOR_PATHS &&
        *place_of(thread, slot_key(conditions, site)) == 0)
        site = 0;
    *shortcut = (struct shortcut){
        .conditions = conditions,
        .key = slot_key(conditions, site != 0 ? site : name_site(path, false)),
        .lacks_path = site == 0 && (has_frames || !path->is_known),
        .end = shortcut->checks + path->check_count,
    };
    for (int i = 0; i < SUCCESSORS; i++)
        shortcut->next[i] = shortcut;
    return shortcut;
}

/* It takes the place of the successor at `index`, and moves to the front. */
static struct slot *follow(struct thread *thread, struct shortcut *shortcut, int index) {
    struct shortcut *last = thread->last_shortcut;
    if (last != NULL) {
        for (; index > 0; index--)
            last->next[index] = last->next[index - 1];
        last->next[0] = shortcut;
    }
    return (thread->last_shortcut = shortcut)->slot;
}

NOINLINE struct slot *slot_by_path(struct thread *thread, unsigned function, const void *caller,
                                   const void *wrapper_frame) {
    uint64_t conditions = conditions_now(function);
    for (int i = 1; thread->last_shortcut != NULL && i < SUCCESSORS; i++)
        if (applies(thread->last_shortcut->next[i], conditions, wrapper_frame))
            return follow(thread, thread->last_shortcut->next[i], i);

    struct path_cache *cache = thread->path_cache;
    if (cache == NULL && (cache = thread->path_cache = calloc(1, sizeof *cache)) == NULL) {
        count_loss(LOST_SITES);
        return find_slot(thread, slot_key(conditions, 0));
    }
    if (UNLIKELY(cache->code_epoch != conditions >> 32 ||
                 cache->shortcut_bytes > MAX_SHORTCUT_BYTES))
        forget_shortcuts(thread, (uint32_t)(conditions >> 32));
    const void *state = probe.python != NULL ? probe.python->state() : NULL;
    const struct call_path *path = &cache->path;
    read_path(cache, state, caller, wrapper_frame);
    uint64_t hash = hash_with(path->hash + path->check_count, conditions);
    hash = hash_with(hash, (uint64_t)path->line << 32 | path->via);
    struct shortcut *shortcut = map_get(&cache->shortcuts, hash);
    if (shortcut == NULL && (shortcut = add_shortcut(thread, hash, conditions)) == NULL) {
        count_loss(LOST_SITES);
        return find_slot(thread, slot_key(conditions, 0));
    }

    /* A call that loses something comes this way each time, to be counted. */
    shortcut->slot = find_slot(thread, shortcut->key);
    if (shortcut->lacks_path)
        count_loss(LOST_PATHS);
    if (shortcut->lacks_path || shortcut->slot->key != shortcut->key)
        return shortcut->slot;
    /* The same instructions may have their frames elsewhere each time, as generators do. */
    memcpy(shortcut->checks, path->checks, path->check_count * sizeof(struct check));
    shortcut->wrapper_frame = wrapper_frame;
    shortcut->state = state;
    shortcut->must_ask_state =
        probe.python != NULL && (state == NULL || state != cache->lasting_state);
    int index = 0;
    while (thread->last_shortcut != NULL && index < SUCCESSORS - 1 &&
           thread->last_shortcut->next[index] != shortcut)
        index++;
    return follow(thread, shortcut, index);
}
