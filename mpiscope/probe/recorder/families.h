/* What the generated wrappers call before and after they forward, family by family. */
#pragma once

#include "recorder/call.h"
#include "recorder/comms.h"
#include "recorder/datatypes.h"
#include "recorder/groups.h"
#include "recorder/shapes.h"

/* The recorder needs the status even if the program does not. */
static inline void keep_status(struct call *call, MPI_Status **status) {
    if (status != NULL && *status == MPI_STATUS_IGNORE) {
        *status = call->statuses_in_frame;
        **status = (MPI_Status){.MPI_SOURCE = MPI_PROC_NULL};
    }
}

/* lifecycle.c */
void reset_lifecycle(void);
/* For a process in which MPI may have been initialized before the probe came in. */
void join_late(void);
/* `session` is NULL for MPI_Init and MPI_Finalize. */
void begin_init(void);
void end_init(struct call *call, const MPI_Session *session);
/* Follows end_call, so that our own start does not count as time in MPI. */
void after_init(const struct call *call);
void begin_finalize(struct call *call, const MPI_Session *session);
void end_finalize(struct call *call);

/* older_threads.c */
void list_older_threads(void);

/* sends.c */
void begin_send(struct call *call, struct payload payload, int dest, int tag, int flags,
                MPI_Comm comm);
void end_send(struct call *call);
void post_send(struct call *call, const MPI_Request *request);
void end_exchange(struct call *call, const MPI_Status *status);
void post_exchange(struct call *call, const MPI_Request *request);

/* receives.c. `status` is NULL in a call that does not wait. */
void begin_receive(struct call *call, struct payload room, int source, int tag, MPI_Comm comm,
                   MPI_Status **status);
void begin_matched_receive(struct call *call, struct payload room, const MPI_Message *message,
                           MPI_Status **status);
void end_receive(struct call *call, const MPI_Status *status);
void post_receive(struct call *call, const MPI_Request *request);
void begin_probe(struct call *call, int source, int tag, MPI_Comm comm, MPI_Status **status);
void end_probe(struct call *call, const int *flag, const MPI_Status *status);
void end_matched_probe(struct call *call, const int *flag, const MPI_Message *message,
                       const MPI_Status *status);

/* persistent.c. `direction` is OP_SEND or OP_RECEIVE, and so is `op` unless it is partitioned. */
void init_message(struct call *call, int direction, struct payload payload, int rank, int tag,
                  int flags, const MPI_Request *request, int op);
void begin_start(struct call *call, int count, const MPI_Request *requests);
void end_start(struct call *call);

/* completions.c */
void begin_completion(struct call *call, int count, const MPI_Request *requests,
                      MPI_Status **statuses, int status_count);
void end_one(struct call *call, const int *flag, const int *index, const MPI_Status *status);
void end_all(struct call *call, const int *flag, const MPI_Status *statuses);
void end_some(struct call *call, const int *count, const int *indices, const MPI_Status *statuses);
void end_get_status(struct call *call, const int *found);
void end_poll(struct call *call, const int *flag);
void begin_cancel(struct call *call, const MPI_Request *request);
void end_request_free(struct call *call);

/* collectives.c */
/* The first is for a collective that moves none of the program's data. */
void begin_collective(struct call *call, MPI_Comm comm, const int *root);
void begin_transfer(struct call *call, MPI_Comm comm, enum shape shape, const struct buffer *send,
                    const struct buffer *receive, const int *root, const MPI_Op *op);
void end_collective(struct call *call, enum shape shape, const struct buffer *send,
                    const struct buffer *receive, const int *root, const MPI_Request *request);
/* For a collective that moves none of the program's data, such as one that makes an object. */
#define END_EMPTY_COLLECTIVE(call, request)                                                        \
    end_collective(call, SHAPE_BARRIER, NULL, NULL, NULL, request)
void init_collective(struct call *call, enum shape shape, const struct buffer *send,
                     const struct buffer *receive, const int *root, const MPI_Request *request);

/* spawns.c */
void reset_spawns(void);
/* Before MPI is up. Returns whether this process was spawned. */
bool note_if_spawned(void);
void add_parent_comm(void);
/* `arguments` are the children's, ended by NULL. They may be NULL, and count only at the root. */
void begin_spawn(struct call *call, MPI_Comm parent, int root, char *const *arguments);
void end_spawn(struct call *call, const MPI_Comm *made);

/* windows_and_files.c */
void reset_windows_and_files(void);
/* How many windows there are on a communicator, and one of them. */
int windows_on(const struct comm *comm, uint64_t *window);
void use_window(struct call *call, MPI_Win window);
void use_target(struct call *call, MPI_Win window, int rank);
void end_window(struct call *call, const MPI_Win *made);
void begin_free_window(struct call *call, const MPI_Win *window);
void end_free_window(struct call *call);
void end_one_sided(struct call *call, uint64_t sent, uint64_t received, const MPI_Request *request);
void use_file(struct call *call, MPI_File file, MPI_Status **status);
void end_open_file(struct call *call, const MPI_File *made);
void begin_close_file(struct call *call, const MPI_File *file);
void end_close_file(struct call *call);
void end_file_access(struct call *call, bool writes, const MPI_Status *status);
void post_file_access(struct call *call, bool writes, uint64_t bytes, const MPI_Request *request);
