/* The interface between the core and its Python extension. That is a library of its own, so that
 * the core also loads into programs without Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/call_path.h"
#include "base/functions.h"

/* The object whose memory Python code has given to mpi4py. */
struct array {
    /* The end of all that the memory's owner has, and that owner. NULL if they are not known. */
    const char *end;
    const void *owner;
    size_t bytes;
    /* "C" or "F" and the shape, as in "F3x4". It is empty if both orders are the same. */
    char layout[64];
};

typedef void frame_visitor(const char *file, const char *function, uint64_t line);

struct core {
    const struct function *functions;
    size_t handle_bytes;
    const void *status_ignore;
    uint32_t (*name_frame)(const char *file, int line, const char *function);
    void (*describe_status)(const void *status, int64_t source_tag_and_bytes[3]);
    void (*on_release)(const void *start, size_t bytes, const void *caller);
};

struct python {
    /* The calling thread's state, or NULL, and the frames in that. Both work without the GIL.
     * `cache` is the thread's own, at first NULL. */
    const void *(*state)(void);
    void (*read_path)(struct call_path *path, void **cache, const void *state);
    /* Whether the calling thread is running Python code, without the GIL. */
    bool (*has_frame)(void);
    /* Visits the calling thread's frames, innermost first. One signal handler may call it. */
    void (*each_frame)(frame_visitor *visit);
    /* The array at an address, if the calling thread has given it to mpi4py since it last forgot
     * its arrays, else NULL. */
    const struct array *(*array_at)(const void *address);
    void (*forget_arrays)(void);
    /* mpi4py must call these in the place of PyObject_GetBuffer and PyBuffer_Release. */
    any_function *get_buffer, *release_buffer;
    /* From now on, `on_release` is told of bytes and arrays that are freed. */
    void (*follow_releases)(void);
    /* An instruction's address stands for one line until this changes. */
    const uint32_t *code_epoch;
    /* NULL unless the calling thread had the GIL. If so, it must take it again. */
    void *(*release_gil)(void);
    void (*take_gil)(void *state);
    /* These two take the GIL. */
    bool (*call_agent)(const char *event, int64_t number, const char *text);
    word (*run_hook)(void *hooks, unsigned function, word *arguments);
    void (*stop)(void);
};

typedef const struct python *python_start(const struct core *core);
