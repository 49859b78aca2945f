/* Buffers that are a function's local variables. */
#pragma once

#include "process/probe.h"

/* `thread` is the calling one. */
bool is_on_stack(struct thread *thread, intptr_t address);
/* Where the locals end of the function whose frame has this address, or NULL. */
const char *end_of_frame(const void *address);
