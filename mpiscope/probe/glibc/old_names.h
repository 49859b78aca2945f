/* Included before every file. From 2.38 on, glibc's headers would turn strtol, sscanf and the like
 * into functions that older versions lack. */
#pragma once

#include <features.h>

#undef __GLIBC_USE_C2X_STRTOL
#undef __GLIBC_USE_C23_STRTOL
#define __GLIBC_USE_C2X_STRTOL 0
#define __GLIBC_USE_C23_STRTOL 0
