/* The compiled frames of a call path. */
#pragma once

#include "base/call_path.h"

/* In a wrapper: its frame, which is its caller's frame pointer and then the return address. NULL
 * where frames are not laid out so. */
#if defined(__x86_64__)
#define WRAPPER_FRAME()                                                                            \
    ((char *)__builtin_dwarf_cfa() - 2 * sizeof(void *) == (char *)__builtin_frame_address(0)      \
         ? __builtin_frame_address(0)                                                              \
         : NULL)
#else
#define WRAPPER_FRAME() NULL
#endif

/* Adds the frames from the wrapper's `caller` out to `native_end`, or to the thread's first. Unless
 * `in_python`, they also give the line. `cache` is the thread's own. */
void read_native_path(struct call_path *path, struct map *cache, const void *caller,
                      const void *wrapper_frame, bool in_python);
