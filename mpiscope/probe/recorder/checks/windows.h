/* The epochs and bounds of windows, which are followed only where buffers are checked. */
#pragma once

#include "recorder/call.h"

enum { ALL_TARGETS = -1000 };

void reset_windows(void);
/* A dynamic window has 0 as its unit. */
void add_window(struct call *call, const MPI_Win *made, MPI_Aint bytes, MPI_Aint unit);
void check_base(struct call *call, const void *base, MPI_Aint bytes);
void check_free_window(struct call *call, const MPI_Win *window);

void end_fence(struct call *call, MPI_Win window, int assertions);
void open_epoch(struct call *call, MPI_Win window, int target);
void close_epoch(struct call *call, MPI_Win window, int target);

void check_access(struct call *call, MPI_Win window, int target, MPI_Aint displacement,
                  MPI_Count count, MPI_Datatype type);
/* `op` is OP_RECEIVE for a get, and else OP_SEND. */
void check_origin(struct call *call, int op, const void *buffer, MPI_Count count, MPI_Datatype type,
                  int target, uint64_t target_bytes);
