#include "loader/bindings.h"

#include <string.h>
#include <unwind.h>

/* The most frames that lie between the unwinder and the caller of the innermost wrapper. */
enum { MAX_PROBE_FRAMES = 16, MAX_BINDING_FRAMES = 8 };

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
    int count, skipped;
};

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *context, void *state) {
    struct walk *walk = state;
    const void *address = (const void *)_Unwind_GetIP(context);
    if (walk->count == 0 && address != walk->start)
        return ++walk->skipped < MAX_PROBE_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
    struct object object;
    if (!object_at(address, &object) || !is_binding(&object)) {
        walk->found = address;
        return _URC_END_OF_STACK;
    }
    return walk->count++ < MAX_BINDING_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

const void *unwind_bindings(const void *address) {
    struct walk walk = {.start = address};
    _Unwind_Backtrace(visit_frame, &walk);
    return walk.found;
}
