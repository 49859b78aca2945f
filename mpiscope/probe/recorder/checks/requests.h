/* Misuse of requests, which is looked for only where buffers are checked. */
#pragma once

#include "recorder/call.h"

/* For MPI_Cancel and MPI_Request_free. */
void check_dropping(struct call *call, const MPI_Request *variable);
/* For a call that has claimed several requests. */
void check_request_list(struct call *call);
