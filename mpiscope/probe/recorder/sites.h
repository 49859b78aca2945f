/* Numbers for frames, and for sites: a line that calls MPI, with a call path and a method. 0 is the
 * unknown one. What is new is noted before these return, since its first call may hang. */
#pragma once

#include "base/call_path.h"

void reset_sites(void);
uint32_t name_frame(const char *file, int line, const char *function);
uint32_t name_address(const void *return_address);
/* With the path, 0 means that there is no room for one more. */
uint32_t name_site(const struct call_path *path, bool with_path);
