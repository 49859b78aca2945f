/* A reading of the calling thread's stack: its call path, and the words that prove it. */
#pragma once

#include "base/compiler.h"
#include "base/map.h"

enum { MAX_PATH_FRAMES = 200, MAX_CHECKS = 6 * MAX_PATH_FRAMES };

/* A word that the reading depended on. Checks are in the order of reading, so those before one
 * show that its place is still part of the stack, and can be read. */
struct check {
    const void *const *place;
    const void *value;
};

/* Numbers from name_frame or name_address, innermost first. */
struct frame_list {
    unsigned count;
    uint32_t numbers[MAX_PATH_FRAMES];
};

struct call_path {
    /* The frame of the call's line, and one of the library by way of which it called MPI, or 0. */
    uint32_t line, via;
    const char *method;
    bool has_line;
    /* If not, only the fields above and the hash hold. */
    bool is_known;
    /* Of the addresses of the instructions, and not of where the frames lie. */
    uint64_t hash;
    /* An address in the interpreter's own frame, if Python is running: the native frames end here.
     */
    const void *native_end;
    struct frame_list python, native;
    unsigned check_count;
    struct check checks[MAX_CHECKS];
};

static inline const void *read_checked(struct call_path *path, const void *place) {
    const void *value;
    __builtin_memcpy(&value, place, sizeof value);
    if (LIKELY(path->check_count < MAX_CHECKS))
        path->checks[path->check_count++] = (struct check){place, value};
    else
        path->is_known = false;
    return value;
}

static inline const void *read_instruction(struct call_path *path, const void *place) {
    const void *instruction = read_checked(path, place);
    path->hash = spread(path->hash + (uintptr_t)instruction);
    return instruction;
}

static inline void add_frame(struct call_path *path, struct frame_list *list, uint32_t number) {
    if (LIKELY(list->count < MAX_PATH_FRAMES && number != 0))
        list->numbers[list->count++] = number;
    else
        path->is_known = false;
}
