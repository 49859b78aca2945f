/* The checks of buffers, which run only if the user has asked for them. */
#pragma once

#include "recorder/requests.h"
#include "recorder/shapes.h"

void reset_buffers(void);

/* Before a call. They add to its `buffers`. `op` is OP_SEND or OP_RECEIVE. */
void check_message(struct call *call, int op, const void *buffer, MPI_Count count,
                   MPI_Datatype type, int peer);
void check_blocks(struct call *call, struct blocks out, struct blocks in);
/* After it. They stay in use if it has made a request, which may be NULL. */
void keep_buffers(struct call *call, const MPI_Request *request);

/* The caller of these three holds the lock. Without a call, nothing is compared. */
void check_start(struct call *call, struct request *request);
void end_buffers(const struct call *call, struct request *request);
void forget_buffers(struct request *request);

/* The program is freeing this memory, or the object at `start` that owns a buffer. Without a
 * `caller` it is ending, and that is no fault. */
void on_release(const void *start, size_t bytes, const void *caller);
bool has_buffers_in_use(void);
