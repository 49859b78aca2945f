#include <errno.h>

#include "process/probe.h"

bool call_agent(const char *event, int64_t number, const char *text) {
    if (probe.python == NULL)
        return false;
    int saved_errno = errno, before = mpiscope_set_internal(INTERNAL_DIRECT);
    bool handled = probe.python->call_agent(event, number, text);
    mpiscope_set_internal(before);
    errno = saved_errno;
    return handled;
}
