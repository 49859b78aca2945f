/* The collective calls on each file and each window, which all its members must make in one order.
 * They count on a channel of their own, whose tag is the ordinal of the call that made the object.
 */
#pragma once

#include "recorder/call.h"

void reset_object_collectives(void);
/* After the call that has made the object. `kind` is KIND_FILE or KIND_WINDOW. */
void follow_collectives(struct call *call, int kind, uint64_t handle);
/* Before and after each collective call on it. The object's last one is its `end`. */
void begin_object_collective(struct call *call, int kind, uint64_t handle, bool is_end);
void end_object_collective(struct call *call);
