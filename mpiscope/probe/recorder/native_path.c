/* A general unwinder takes microseconds, so each return address is looked up once, for a rule that
 * takes nanoseconds to follow. */
#include "recorder/native_path.h"

#include <stdlib.h>
#include <string.h>
#include <unwind.h>

#include "loader/bindings.h"
#include "process/probe.h"
#include "recorder/frame_rules.h"
#include "recorder/sites.h"

/* A path leaves out all but the first two, and in Python also the interpreter. */
enum owner {
    OWNER_PROGRAM,
    OWNER_INTERPRETER,
    OWNER_MPI4PY,
    OWNER_BINDING,
    OWNER_LIBC,
    OWNER_GO_BETWEEN,
    OWNER_UNKNOWN,
};

struct native_frame {
    const void *address;
    /* The bytes before it, which show if a library has been unloaded and another put there. */
    uint64_t code;
    struct frame_rule rule;
    enum owner owner;
    const char *method;
    uint32_t number;
    bool is_named;
};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static enum owner owner_of(const struct object *object) {
    static const char *const go_betweens[] = {"libffi",       "_ctypes.", "_cffi_backend.",
                                              "libmpiscope_", "libmpi.",  "libmpi_abi.",
                                              "libopen_mpi."};
    const char *file = basename(object->path);
    for (size_t i = 0; i < sizeof go_betweens / sizeof *go_betweens; i++)
        if (starts_with(file, go_betweens[i]))
            return OWNER_GO_BETWEEN;
    if (starts_with(file, "libc.so") || starts_with(file, "libpthread.so"))
        return OWNER_LIBC;
    if (strstr(object->path, "/mpi4py/MPI.") != NULL)
        return OWNER_MPI4PY;
    if (is_binding(object))
        return OWNER_BINDING;
    return object_symbol(object, "PyEval_EvalCode") != NULL ? OWNER_INTERPRETER : OWNER_PROGRAM;
}

static bool is_identifier(const struct object *object, const char *text) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    return object_contains(object, text) &&
           _Unwind_FindEnclosingFunction((char *)text + 1) == NULL && *text != '\0' &&
           text[strspn(text, letters)] == '\0';
}

/* Python's name for the function of an extension that `address` returns into, or NULL. In the
 * tables of methods and properties, which even a stripped extension has, a function follows its
 * name. */
static const char *method_at(const struct object *object, const void *address) {
    const void *function = _Unwind_FindEnclosingFunction((void *)address);
    const char *found = NULL;
    for (size_t i = 0; function != NULL && i < object->header_count; i++) {
        const Elf64_Phdr *header = &object->headers[i];
        if (header->p_type != PT_LOAD || !(header->p_flags & PF_W))
            continue;
        uintptr_t start = object->base + header->p_vaddr;
        const char *const *pair = (const char *const *)(start + -start % sizeof *pair);
        for (; (uintptr_t)(pair + 2) <= start + header->p_filesz; pair++) {
            if (pair[1] != function || !is_identifier(object, pair[0]))
                continue;
            if (found != NULL && strcmp(found, pair[0]) != 0)
                return NULL;
            found = pair[0];
        }
    }
    return found;
}

static inline uint64_t code_before(const void *address) {
    uint64_t code;
    memcpy(&code, (const char *)address - sizeof code, sizeof code);
    return code;
}

static RARE struct native_frame *learn(struct map *cache, const void *address) {
    static struct native_frame unknown = {.owner = OWNER_UNKNOWN, .is_named = true};
    free(map_take(cache, (uintptr_t)address));
    struct native_frame *frame = malloc(sizeof *frame);
    if (frame == NULL || !map_put(cache, (uintptr_t)address, frame)) {
        free(frame);
        return &unknown;
    }
    struct object object;
    *frame = unknown;
    if (object_at(address, &object)) {
        *frame = (struct native_frame){address, code_before(address), find_frame_rule(address),
                                       owner_of(&object)};
        frame->method = frame->owner == OWNER_MPI4PY ? method_at(&object, address) : NULL;
    }
    return frame;
}

static inline struct native_frame *look_up(struct map *cache, const void *address) {
    struct native_frame *frame = map_get(cache, (uintptr_t)address);
    if (LIKELY(frame != NULL &&
               (frame->owner == OWNER_UNKNOWN || frame->code == code_before(address))))
        return frame;
    return learn(cache, address);
}

static inline uint32_t number_of(struct native_frame *frame) {
    if (UNLIKELY(!frame->is_named)) {
        frame->number = name_address(frame->address);
        frame->is_named = true;
    }
    return frame->number;
}

struct cursor {
    const char *stack_pointer;
    /* Where the frame's own frame pointer lies, since it or a frame that it called saved that. */
    const void *frame_pointer_place;
};

/* Moves to the caller's frame. False if that cannot be found. */
static inline bool step(struct call_path *path, struct cursor *cursor, struct frame_rule rule) {
    if (rule.base == BASE_UNKNOWN)
        return false;
    const char *base = cursor->stack_pointer;
    if (rule.base != BASE_STACK_POINTER &&
        (base = read_checked(path, cursor->frame_pointer_place)) < cursor->stack_pointer)
        return false;
    const char *top = base + rule.offset;
    if (rule.base == BASE_STORED) {
        top = read_checked(path, top);
        cursor->frame_pointer_place = base;
    } else if (rule.saved_frame_pointer != 0) {
        cursor->frame_pointer_place = top + rule.saved_frame_pointer;
    }
    bool is_further_out = top > cursor->stack_pointer;
    cursor->stack_pointer = top;
    return is_further_out;
}

/* False if it did not reach the end. `first` is the innermost frame that is not a binding's. */
static bool walk(struct call_path *path, struct map *cache, const char *wrapper_frame,
                 bool in_python, struct native_frame **first) {
    struct cursor cursor = {wrapper_frame + 2 * sizeof(void *), wrapper_frame};
    enum owner inner = OWNER_UNKNOWN;
    do {
        const void *address = read_instruction(path, cursor.stack_pointer - sizeof(void *));
        struct native_frame *frame = look_up(cache, address);
        if (*first == NULL && frame->owner != OWNER_BINDING)
            *first = frame;
        /* The C library also ends the stacks of coroutines and of signal handlers. */
        if (address == NULL || frame->rule.base == BASE_NONE ||
            (frame->rule.base == BASE_UNKNOWN && frame->owner == OWNER_LIBC))
            return path->native_end == NULL;
        if (!step(path, &cursor, frame->rule))
            return false;
        if (path->native_end != NULL && cursor.stack_pointer > (const char *)path->native_end)
            return frame->owner == OWNER_INTERPRETER;
        if (frame->owner == OWNER_PROGRAM || (frame->owner == OWNER_INTERPRETER && !in_python))
            add_frame(path, &path->native, number_of(frame));
        /* One method may call another, and the program wrote the outermost. */
        if (frame->owner == OWNER_MPI4PY && (inner != OWNER_MPI4PY || frame->method != NULL))
            path->method = frame->method;
        inner = frame->owner;
    } while (path->check_count < MAX_CHECKS && path->native.count < MAX_PATH_FRAMES);
    return path->is_known = false;
}

void read_native_path(struct call_path *path, struct map *cache, const void *caller,
                      const void *wrapper_frame, bool in_python) {
    struct native_frame *first = NULL;
    if (wrapper_frame == NULL || !walk(path, cache, wrapper_frame, in_python, &first)) {
        /* Python's frames are still a true path, to the line that called the compiled code. */
        path->native.count = 0;
        path->method = NULL;
        path->is_known &= path->python.count > 0;
    }
    if (first == NULL && (first = look_up(cache, caller))->owner == OWNER_BINDING) {
        const void *program = unwind_bindings(caller);
        first = program != NULL ? look_up(cache, program) : first;
    }
    if (!in_python) {
        path->line = number_of(first);
        path->has_line = first->owner != OWNER_UNKNOWN;
    } else if (path->has_line && path->via == 0 && first->owner == OWNER_PROGRAM) {
        path->via = number_of(first);
    }
}
