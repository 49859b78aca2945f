/* Starting a process that the program cannot notice. */
#pragma once

#include <stdbool.h>

/* Runs `arguments` with `inherited` as its descriptor 3, and with our standard error. It is no
 * child of ours, has its own session, may use every core, and has all signals blocked. */
bool start_daemon(char *const *arguments, char *const *environment, int inherited);
