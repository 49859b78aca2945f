#include "recorder/sites.h"

#include <pthread.h>
#include <stdlib.h>

#include "loader/objects.h"
#include "process/segment.h"

/* One recursive function must not use up all paths, nor paths the room for notes. */
enum { MAX_PATHS = 1 << 15, MAX_PATHS_OF_A_LINE = 1 << 12, MAX_FRAMES = 4 * SEGMENT_MAX_SITES };
enum { NOTES_BYTES_FOR_PATHS = SEGMENT_NOTES_BYTES / 8 * 3 };

static pthread_mutex_t naming = PTHREAD_MUTEX_INITIALIZER;
/* `lines` has 1 + the number of paths of each frame that is a site's line. */
static struct map frames, sites, lines, labels;
static unsigned path_count;

void reset_sites(void) {
    map_clear(&frames);
    map_clear(&sites);
    map_clear(&lines);
    path_count = 0;
    for (size_t i = 0; i < labels.capacity; i++)
        free(labels.entries[i].value);
    map_clear(&labels);
}

static uint32_t number_in(const struct map *map, uint64_t key) {
    return (uint32_t)(uintptr_t)map_get(map, key);
}

/* Sends the note with the next number as its field `name`. The caller holds the lock. */
static uint32_t define(struct map *map, uint64_t key, struct note *note, const char *name) {
    note_number(note, name, (int64_t)map->count + 1);
    bool defined = send_note(note, false) && map_put(map, key, (void *)(map->count + 1));
    return defined ? (uint32_t)map->count : 0;
}

uint32_t name_frame(const char *file, int line, const char *function) {
    uint64_t file_key = hash_text(file);
    pthread_mutex_lock(&naming);
    const char *label = map_get(&labels, file_key);
    uint64_t key = hash_with(hash_with(file_key, hash_text(label)), hash_text(function));
    key = hash_with(key, (uint64_t)line);
    uint32_t frame = number_in(&frames, key);
    if (frame == 0 && frames.count < MAX_FRAMES) {
        struct note note = begin_note("frame");
        note_text(&note, "file", file);
        note_text(&note, "label", label);
        note_number(&note, "line", line);
        note_text(&note, "function", function);
        frame = define(&frames, key, &note, "frame");
    }
    pthread_mutex_unlock(&naming);
    return frame;
}

uint32_t name_address(const void *return_address) {
    struct object object;
    if (!object_at(return_address, &object))
        return 0;
    uint64_t offset = (uintptr_t)return_address - object.base;
    uint64_t key = hash_with(hash_text(object.path), offset);
    char *file = realpath(object.path[0] != '\0' ? object.path : "/proc/self/exe", NULL);
    pthread_mutex_lock(&naming);
    uint32_t frame = number_in(&frames, key);
    if (frame == 0 && frames.count < MAX_FRAMES) {
        struct note note = begin_note("frame");
        note_text(&note, "file", file != NULL ? file : object.path);
        note_number(&note, "offset", (int64_t)offset);
        frame = define(&frames, key, &note, "frame");
    }
    pthread_mutex_unlock(&naming);
    free(file);
    return frame;
}

/* The path's frames, outermost first. */
static uint32_t frame_at(const struct call_path *path, unsigned index) {
    if (index < path->python.count)
        return path->python.numbers[path->python.count - 1 - index];
    return path->native.numbers[path->native.count - 1 - (index - path->python.count)];
}

static uint32_t define_site(const struct call_path *path, unsigned depth, uint64_t key) {
    uintptr_t paths = number_in(&lines, path->line);
    uint64_t unread_bytes = LOAD(probe.header->notes_head) - LOAD(probe.header->notes_tail);
    if (paths == 0 && lines.count + 1 >= SEGMENT_MAX_SITES)
        return 0;
    if (depth > 0 && (path_count >= MAX_PATHS || paths > MAX_PATHS_OF_A_LINE ||
                      unread_bytes > NOTES_BYTES_FOR_PATHS))
        return 0;
    struct note note = begin_note("site");
    note_number(&note, "line", path->line);
    if (path->via != 0)
        note_number(&note, "via", path->via);
    note_text(&note, "method", path->method);
    for (unsigned i = 0; i < depth; i++)
        note_raw(&note, "%s%u%s", i == 0 ? ",\"path\":[" : "", frame_at(path, i),
                 i + 1 == depth ? "]" : ",");
    path_count += depth > 0;
    map_put(&lines, path->line, (void *)((paths != 0 ? paths : 1) + (depth > 0)));
    return define(&sites, key, &note, "site");
}

uint32_t name_site(const struct call_path *path, bool with_path) {
    unsigned depth = with_path ? path->python.count + path->native.count : 0;
    uint32_t site = 0;
    if (path->has_line ? path->line != 0 : depth > 0) {
        uint64_t key = hash_with(hash_with(hash_text(path->method), path->line), path->via);
        for (unsigned i = 0; i < depth; i++)
            key = hash_with(key, frame_at(path, i));
        pthread_mutex_lock(&naming);
        if ((site = number_in(&sites, key)) == 0)
            site = define_site(path, depth, key);
        pthread_mutex_unlock(&naming);
    }
    if (site == 0 && path->has_line && !with_path)
        count_loss(LOST_SITES);
    return site;
}

/* Frames in `file` that are named from now on show as `label`. */
EXPORT void mpiscope_label_source(const char *file, const char *label) {
    char *copy = strdup(label);
    pthread_mutex_lock(&naming);
    free(map_take(&labels, hash_text(file)));
    if (copy != NULL && !map_put(&labels, hash_text(file), copy))
        free(copy);
    pthread_mutex_unlock(&naming);
}
