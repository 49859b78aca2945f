#include "loader/bindings.h"

#include <string.h>
#include <unwind.h>

/* The most frames that lie between the unwinder and the caller of the innermost wrapper. */
enum { MAX_PROBE_FRAMES = 16 };

static bool is_named(const struct object *object, const char *part) {
    const char *file = basename(object->path);
    return strncmp(file, "libmpi", 6) == 0 && strstr(file, part) != NULL;
}

bool is_fortran_binding(const struct object *object) {
    return is_named(object, "fort") || is_named(object, "_mpifh") || is_named(object, "_usempi");
}

bool is_binding(const struct object *object) {
    return is_fortran_binding(object) || is_named(object, "cxx") || is_named(object, "_ilp64");
}

struct walk {
    const void *start, *found;
    struct binding_frame *frames;
    int count, skipped;
    uintptr_t frame_pointer;
};

/* The unwinder gives a frame's address together with the top of the frame that it called. */
static const void *const *return_place(struct _Unwind_Context *context, struct walk *walk) {
#if defined(__x86_64__)
    enum { RBP = 6 };
    uintptr_t top = _Unwind_GetCFA(context);
    const void *const *place = (const void *const *)top - 1;
    /* Only a frame with a frame pointer can hold an array of varying size. */
    bool fixed = walk->frame_pointer != top - 2 * sizeof(void *);
    walk->frame_pointer = _Unwind_GetGR(context, RBP);
    return fixed && (uintptr_t)*place == _Unwind_GetIP(context) ? place : NULL;
#else
    (void)context, (void)walk;
    return NULL;
#endif
}

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *context, void *state) {
    struct walk *walk = state;
    const void *address = (const void *)_Unwind_GetIP(context);
    if (walk->count == 0 && address != walk->start)
        return ++walk->skipped < MAX_PROBE_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
    const void *const *place = return_place(context, walk);
    if (walk->count > 0)
        walk->frames[walk->count - 1].return_place = place;
    struct object object;
    if (!object_at(address, &object) || !is_binding(&object)) {
        walk->found = address;
        return _URC_END_OF_STACK;
    }
    if (walk->count == MAX_BINDING_FRAMES)
        return _URC_END_OF_STACK;
    walk->frames[walk->count++] = (struct binding_frame){address, NULL};
    return _URC_NO_REASON;
}

const void *unwind_bindings(const void *address, struct binding_frame frames[MAX_BINDING_FRAMES],
                            int *count) {
    struct walk walk = {.start = address, .frames = frames};
    _Unwind_Backtrace(visit_frame, &walk);
    *count = walk.count;
    return walk.found;
}
