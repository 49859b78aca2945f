/* Calls on a window or a file are shown with the communicator that it was made on. */
#include "recorder/messages.h"

static struct map windows, files;

void reset_windows_and_files(void) {
    windows = files = (struct map){0};
}

static struct comm *owner_of(const struct map *owners, uint64_t handle) {
    lock_tables();
    struct comm *comm = map_get(owners, handle);
    unlock_tables();
    return comm;
}

static void set_owner(struct map *owners, uint64_t handle, struct comm *comm) {
    lock_tables();
    struct comm *stale = map_take(owners, handle);
    if (comm != NULL && map_put(owners, handle, comm))
        comm->references++;
    if (stale != NULL)
        release_comm(stale);
    unlock_tables();
}

static struct comm *adopt(struct map *owners, uint64_t handle, MPI_Group group) {
    struct comm *comm = comm_of_group(group);
    REAL(Group_free)(&group);
    set_owner(owners, handle, comm);
    return comm;
}

static void end_freeing(struct call *call, struct map *owners) {
    /* Another thread may have been given the same handle already. */
    if (succeeded(call) && call->comm != NULL && owner_of(owners, call->handle) == call->comm)
        set_owner(owners, call->handle, NULL);
}

void use_window(struct call *call, MPI_Win window) {
    struct comm *comm = owner_of(&windows, (uint64_t)window);
    MPI_Group group;
    if (comm == NULL && probe.may_query && abi_is_window(window) &&
        REAL(Win_get_group)(window, &group) == MPI_SUCCESS)
        comm = adopt(&windows, (uint64_t)window, group);
    set_comm(call, comm);
}

void use_target(struct call *call, MPI_Win window, int rank) {
    use_window(call, window);
    call->record->operation.peer = job_rank(call->comm, rank);
    call->has_target = rank != MPI_PROC_NULL;
}

void end_window(struct call *call, const MPI_Win *made) {
    END_EMPTY_COLLECTIVE(call, NULL);
    if (succeeded(call))
        set_owner(&windows, (uint64_t)*made, call->comm);
}

void begin_free_window(struct call *call, const MPI_Win *window) {
    if (window != NULL)
        set_comm(call, owner_of(&windows, call->handle = (uint64_t)*window));
    if (call->comm != NULL && LOAD(call->comm->guarded))
        probe.executor->on_free(call->handle);
}

int windows_on(const struct comm *comm, uint64_t *window) {
    int count = 0;
    lock_tables();
    for (size_t i = 0; i < windows.capacity; i++) {
        if (windows.entries[i].value == comm) {
            *window = windows.entries[i].key;
            count++;
        }
    }
    unlock_tables();
    return count;
}

void end_free_window(struct call *call) {
    end_freeing(call, &windows);
}

static void post_other(struct call *call, const MPI_Request *request, bool reads_status) {
    call->record->operation.op = OP_OTHER;
    call->record->operation.flags |= FLAG_POSTS;
    track_request(call, request, reads_status);
}

void end_one_sided(struct call *call, uint64_t sent, uint64_t received,
                   const MPI_Request *request) {
    if (!succeeded(call))
        return;
    if (call->has_target) {
        call->record->sent_bytes = sent;
        call->record->received_bytes = received;
    }
    if (request != NULL)
        post_other(call, request, false);
}

void use_file(struct call *call, MPI_File file, MPI_Status **status) {
    struct comm *comm = owner_of(&files, (uint64_t)file);
    MPI_Group group;
    if (comm == NULL && probe.may_query && abi_is_file(file) &&
        REAL(File_get_group)(file, &group) == MPI_SUCCESS)
        comm = adopt(&files, (uint64_t)file, group);
    set_comm(call, comm);
    keep_status(call, status);
}

void end_open_file(struct call *call, const MPI_File *made) {
    if (succeeded(call)) {
        END_EMPTY_COLLECTIVE(call, NULL);
        set_owner(&files, (uint64_t)*made, call->comm);
    } else {
        /* The ranks agree that a file cannot be opened, so the collective did take place. */
        call->record->operation.flags |= FLAG_POSTS | FLAG_COMPLETES;
    }
}

void begin_close_file(struct call *call, const MPI_File *file) {
    if (file != NULL)
        set_comm(call, owner_of(&files, call->handle = (uint64_t)*file));
}

void end_close_file(struct call *call) {
    end_freeing(call, &files);
}

void end_file_access(struct call *call, bool writes, const MPI_Status *status) {
    if (succeeded(call) && status != NULL)
        *(writes ? &call->record->sent_bytes : &call->record->received_bytes) =
            abi_status_bytes(status);
}

/* A read may meet the end of the file, so its bytes count when it completes. */
void post_file_access(struct call *call, bool writes, uint64_t bytes, const MPI_Request *request) {
    if (!succeeded(call))
        return;
    *(writes ? &call->record->sent_bytes : &call->record->detail) = bytes;
    post_other(call, request, !writes);
}
