/* Waits between a tool and its `serve` are made of polls. They then leave the core and the library
 * to others, and can fail once the other side has ended. */
#include <sched.h>
#include <unistd.h>

#include "reserve/reserve.h"

enum { EAGER_POLLS = 2000, PAUSE_US = 200 };
static const uint64_t stuck_ns = 5000000000;

/* On a reserved rank. Only one wait fails, since `serve` may go on to talk to the others. */
static bool is_over, was_interrupted, is_waiting;
static uint64_t active_ns;

void interrupt_waits(void) {
    STORE(active_ns, monotonic_ns());
    STORE(is_over, true);
}

bool is_serve_stuck(void) {
    uint64_t since_ns = LOAD(active_ns);
    return (!LOAD(was_interrupted) || LOAD(is_waiting)) && monotonic_ns() - since_ns > stuck_ns;
}

/* Whether a poll is to fail, given whether the program had ended before it. */
static bool interrupts(bool found, bool had_ended) {
    bool fails =
        !found && had_ended && !__atomic_exchange_n(&was_interrupted, true, __ATOMIC_ACQ_REL);
    STORE(is_waiting, !found && !fails);
    if (LOAD(is_over) && (found || fails))
        STORE(active_ns, monotonic_ns());
    return fails;
}

static void pause_after(uint64_t polls) {
    if (polls < EAGER_POLLS)
        sched_yield();
    else
        usleep(PAUSE_US);
}

/* On a rank of the program. A reserved rank's last message stays unreceived until the end. */
static bool has_serve_returned(int source) {
    int found = 1;
    for (int i = 0; found && i < reservation.reserved_size; i++)
        if (source == i || source == MPI_ANY_SOURCE)
            UNCHANGED(Iprobe)
    (reservation.program_size + i, TAG_END, control_comm, &found, MPI_STATUS_IGNORE);
    return found;
}

static bool is_tool_comm(MPI_Comm comm) {
    return LOAD(reservation.is_connected) && comm == reservation.tool_comm;
}

static int await_message(int source, int tag, MPI_Comm comm) {
    bool is_reserved = reservation.is_reserved, crosses = is_tool_comm(comm);
    for (uint64_t polls = 0; is_reserved || crosses; pause_after(polls++)) {
        bool had_ended = is_reserved ? crosses && LOAD(is_over)
                                     : polls >= EAGER_POLLS && has_serve_returned(source);
        int found, result = SUBSTITUTE(Iprobe)(source, tag, comm, &found, MPI_STATUS_IGNORE);
        if (result != MPI_SUCCESS)
            return result;
        if (is_reserved ? interrupts(found, had_ended) : had_ended && !found)
            return MPI_ERR_PENDING;
        if (found)
            break;
    }
    return MPI_SUCCESS;
}

#define AFTER_MESSAGE(name, ...)                                                                   \
    int result = await_message(source, tag, comm);                                                 \
    return result != MPI_SUCCESS ? result : SUBSTITUTE(name)(__VA_ARGS__)

static int receive(void *buffer, int count, MPI_Datatype type, int source, int tag, MPI_Comm comm,
                   MPI_Status *status) {
    AFTER_MESSAGE(Recv, buffer, count, type, source, tag, comm, status);
}

static int receive_large(void *buffer, MPI_Count count, MPI_Datatype type, int source, int tag,
                         MPI_Comm comm, MPI_Status *status) {
    AFTER_MESSAGE(Recv_c, buffer, count, type, source, tag, comm, status);
}

static int probe_message(int source, int tag, MPI_Comm comm, MPI_Status *status) {
    AFTER_MESSAGE(Probe, source, tag, comm, status);
}

static int match_message(int source, int tag, MPI_Comm comm, MPI_Message *message,
                         MPI_Status *status) {
    AFTER_MESSAGE(Mprobe, source, tag, comm, message, status);
}

/* The rest is for reserved ranks only. */

/* A loop that polls may be about to look for another tag. */
static bool is_all_received(void) {
    int found = 1;
    if (LOAD(is_over))
        SUBSTITUTE(Iprobe)
    (MPI_ANY_SOURCE, MPI_ANY_TAG, reservation.tool_comm, &found, MPI_STATUS_IGNORE);
    return !found;
}

#define POLL(may_fail, name, ...)                                                                  \
    bool had_ended = may_fail && is_all_received();                                                \
    int result = SUBSTITUTE(name)(__VA_ARGS__);                                                    \
    return result == MPI_SUCCESS && interrupts(*found, had_ended) ? MPI_ERR_PENDING : result

static int poll_message(int source, int tag, MPI_Comm comm, int *found, MPI_Status *status) {
    POLL(is_tool_comm(comm), Iprobe, source, tag, comm, found, status);
}

static int poll_to_match(int source, int tag, MPI_Comm comm, int *found, MPI_Message *message,
                         MPI_Status *status) {
    POLL(is_tool_comm(comm), Improbe, source, tag, comm, found, message, status);
}

static int poll_request(MPI_Request *request, int *found, MPI_Status *status) {
    POLL(true, Test, request, found, status);
}

#define POLL_UNTIL(is_done, name, ...)                                                             \
    for (uint64_t polls = 0;; pause_after(polls++)) {                                              \
        bool had_ended = LOAD(is_over) && polls >= EAGER_POLLS;                                    \
        int done UNUSED, result = SUBSTITUTE(name)(__VA_ARGS__);                                   \
        if (result == MPI_SUCCESS && interrupts(is_done, had_ended))                               \
            return MPI_ERR_PENDING;                                                                \
        if (result != MPI_SUCCESS || (is_done))                                                    \
            return result;                                                                         \
    }

static int wait_for_one(MPI_Request *request, MPI_Status *status) {
    POLL_UNTIL(done, Test, request, &done, status)
}

static int wait_for_all(int count, MPI_Request *requests, MPI_Status *statuses) {
    POLL_UNTIL(done, Testall, count, requests, &done, statuses)
}

static int wait_for_any(int count, MPI_Request *requests, int *index, MPI_Status *status) {
    POLL_UNTIL(done, Testany, count, requests, index, &done, status)
}

static int wait_for_some(int count, MPI_Request *requests, int *done_count, int *indices,
                         MPI_Status *statuses) {
    POLL_UNTIL(*done_count != 0, Testsome, count, requests, done_count, indices, statuses)
}

void override_waits(void) {
    OVERRIDE(Recv, receive);
    OVERRIDE(Recv_c, receive_large);
    OVERRIDE(Probe, probe_message);
    OVERRIDE(Mprobe, match_message);
    if (!reservation.is_reserved)
        return;
    OVERRIDE(Iprobe, poll_message);
    OVERRIDE(Improbe, poll_to_match);
    OVERRIDE(Test, poll_request);
    OVERRIDE(Wait, wait_for_one);
    OVERRIDE(Waitall, wait_for_all);
    OVERRIDE(Waitany, wait_for_any);
    OVERRIDE(Waitsome, wait_for_some);
}

/* For a Python tool, whose `serve` ends with the exception of that wait. */
EXPORT int mpiscope_was_interrupted(void) {
    return LOAD(was_interrupted);
}
