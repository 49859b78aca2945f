#include "recorder/checks/locals.h"

#include <pthread.h>
#include <unwind.h>

enum { MOST_FRAMES = 64 };

bool is_on_stack(struct thread *thread, intptr_t address) {
    pthread_attr_t attributes;
    if (thread->stack_end == 0 && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        void *start;
        size_t bytes;
        pthread_attr_getstack(&attributes, &start, &bytes);
        pthread_attr_destroy(&attributes);
        thread->stack_start = (uintptr_t)start;
        thread->stack_end = (uintptr_t)start + bytes;
    }
    return (uintptr_t)address >= thread->stack_start && (uintptr_t)address < thread->stack_end;
}

struct search {
    uintptr_t address, end;
    int frames;
};

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *context, void *state) {
    struct search *search = state;
    if (_Unwind_GetCFA(context) <= search->address)
        return ++search->frames < MOST_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
    search->end = _Unwind_GetCFA(context);
    return _URC_END_OF_STACK;
}

const char *end_of_frame(const void *address) {
    struct search search = {(uintptr_t)address};
    _Unwind_Backtrace(visit_frame, &search);
    return (const char *)search.end;
}
