#include "recorder/checks/requests.h"

#include "recorder/lock.h"
#include "recorder/requests.h"

/* The library gives one handle to many requests that are complete from the start. */
static struct request *only_request_of(MPI_Request handle) {
    struct request *request = peek_request(handle);
    return request != NULL && request->next_sharing == request ? request : NULL;
}

RARE void check_dropping(struct call *call, const MPI_Request *variable) {
    lock_tables();
    const struct request *request = variable != NULL ? only_request_of(*variable) : NULL;
    request = request != NULL && request->persistent ? request->part : request;
    if (request != NULL && request->op == OP_COLLECTIVE)
        report_fault(PROBLEM_DROPPED_COLLECTIVE, call->key, request->pending->key, 0, 0);
    else if (request != NULL && request->op == OP_RECEIVE && !request->cancelling &&
             (call->key & 0xffff) == FN_Request_free)
        report_fault(PROBLEM_FREED_RECEIVE, call->key, request->pending->key, 0, 0);
    unlock_tables();
}

RARE void check_request_list(struct call *call) {
    lock_tables();
    for (int i = 0; i < call->claim_count; i++) {
        const struct request *request =
            call->claims[i].request == NULL ? only_request_of(call->handles[i]) : NULL;
        if (request != NULL && request->op == OP_RECEIVE && request->active &&
            request->pending->waiter == call->thread->area_number + 1)
            report_fault(PROBLEM_LISTED_TWICE, call->key, request->pending->key, 0, 0);
    }
    unlock_tables();
}
