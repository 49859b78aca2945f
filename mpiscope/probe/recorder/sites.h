/* Numbers for the sites: the lines that call MPI. Site 0 is the unknown one. */
#pragma once

#include "process/probe.h"

void reset_sites(void);

/* A new site is noted before this returns, since its first call may hang. */
uint32_t name_site(const char *file, int line, const char *caller);

/* The site of a return address, in a program without Python. */
uint32_t native_site(struct thread *thread, const void *address);
