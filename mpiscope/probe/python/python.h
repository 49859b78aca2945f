/* The interface between the core and its Python extension. That is a library of its own, so that
 * the core also loads into programs without Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/call_path.h"
#include "base/functions.h"

struct core {
    const struct function *functions;
    size_t handle_bytes;
    const void *status_ignore;
    uint32_t (*name_frame)(const char *file, int line, const char *function);
    void (*describe_status)(const void *status, int64_t source_tag_and_bytes[3]);
};

struct python {
    /* The calling thread's state, or NULL, and the frames in that. Both work without the GIL.
     * `cache` is the thread's own, at first NULL. */
    const void *(*state)(void);
    void (*read_path)(struct call_path *path, void **cache, const void *state);
    /* Whether the calling thread is running Python code, without the GIL. */
    bool (*has_frame)(void);
    /* An instruction's address stands for one line until this changes. */
    const uint32_t *code_epoch;
    /* These two take the GIL. */
    bool (*call_agent)(const char *event, int64_t number, const char *text);
    word (*run_hook)(void *hooks, unsigned function, word *arguments);
    void (*stop)(void);
};

typedef const struct python *python_start(const struct core *core);
