/* The interface between the core and its Python extension. That is a library of its own, so that
 * the core also loads into programs without Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/functions.h"

struct core {
    const struct function *functions;
    size_t handle_bytes;
    const void *status_ignore;
    uint32_t (*name_site)(const char *file, int line, const char *caller, const char *package_file,
                          const void *address);
    void (*describe_status)(const void *status, int64_t source_tag_and_bytes[3]);
};

/* The offsets that lead from a thread's state to its instruction. An instruction's address stands
 * for one line until the epoch changes. */
struct python_frames {
    size_t to_holder, to_frame, to_instruction;
    const uint32_t *epoch;
};

struct python_site {
    uint32_t number;
    /* The thread's state if the site is in its innermost frame, and so can be cached; else NULL. */
    const void *state;
};

struct python {
    /* The calling thread's site, without the GIL. `cache` is the thread's own, at first NULL. */
    struct python_site (*site)(void **cache, const void *return_address);
    /* Whether the calling thread is running Python code, without the GIL. */
    bool (*has_frame)(void);
    const struct python_frames *frames;
    /* These two take the GIL. */
    bool (*call_agent)(const char *event, int64_t number, const char *text);
    word (*run_hook)(void *hooks, unsigned function, word *arguments);
    void (*stop)(void);
};

typedef const struct python *python_start(const struct core *core);
