#include "recorder/frame_rules.h"

#include <stddef.h>
#include <unwind.h>

#if defined(__x86_64__)

enum { RBP = 6, RSP = 7, COLUMNS = 18, WORD = sizeof(void *), SAVED_REGISTERS = 6 };
enum { UNSAVED = 0, SAVED_AT_OFFSET = 1, LEAST_UNDEFINED = 6 };

/* GCC's unwinder gives the row of a table only through this function, whose interface is frozen. */
struct frame_state {
    void *cfa, *eh_ptr;
    long cfa_offset, args_size, offsets[COLUMNS];
    unsigned short cfa_register, return_column;
    char saved[COLUMNS];
};
struct frame_state *__frame_state_for(void *instruction, struct frame_state *state);

struct search {
    uintptr_t address;
    const uintptr_t *bottom, *frame_pointer;
    struct frame_rule rule;
};

/* The unwinder gives a frame's address together with the top of the frame that it called. */
static _Unwind_Reason_Code find_stored_top(struct _Unwind_Context *context, void *state) {
    struct search *search = state;
    const uintptr_t *top = (const uintptr_t *)_Unwind_GetCFA(context);
    const uintptr_t *own = search->frame_pointer;
    if (search->bottom == NULL) {
        if (_Unwind_GetIP(context) == search->address) {
            search->bottom = top;
            search->frame_pointer = (const uintptr_t *)_Unwind_GetGR(context, RBP);
        }
        return _URC_NO_REASON;
    }
    if (search->bottom < own && own < top - 2 && own[0] == _Unwind_GetGR(context, RBP) &&
        own[1] == _Unwind_GetIP(context) && top[-1] == own[1])
        for (int i = SAVED_REGISTERS; i > 0; i--)
            if (own - i >= search->bottom && own[-i] == (uintptr_t)top)
                search->rule = (struct frame_rule){BASE_STORED, -i * WORD};
    return _URC_END_OF_STACK;
}

struct frame_rule find_frame_rule(const void *address) {
    struct frame_rule unknown = {BASE_UNKNOWN};
    struct frame_state row;
    if (_Unwind_FindEnclosingFunction((void *)address) == NULL)
        return unknown;
    if (__frame_state_for((char *)address - 1, &row) == NULL) {
        /* The table has an expression for the top, so see what the unwinder makes of that. */
        struct search search = {(uintptr_t)address, .rule = unknown};
        _Unwind_Backtrace(find_stored_top, &search);
        return search.rule;
    }
    if (row.return_column >= COLUMNS)
        return unknown;
    if (row.saved[row.return_column] >= LEAST_UNDEFINED)
        return (struct frame_rule){BASE_NONE};
    if (row.saved[row.return_column] != SAVED_AT_OFFSET ||
        row.offsets[row.return_column] != -WORD || row.saved[RBP] > SAVED_AT_OFFSET ||
        (row.cfa_register != RSP && row.cfa_register != RBP) || row.cfa_offset > INT32_MAX)
        return unknown;
    return (struct frame_rule){row.cfa_register == RSP ? BASE_STACK_POINTER : BASE_FRAME_POINTER,
                               (int32_t)row.cfa_offset,
                               row.saved[RBP] == UNSAVED ? 0 : (int32_t)row.offsets[RBP]};
}

#else

struct frame_rule find_frame_rule(const void *address) {
    (void)address;
    return (struct frame_rule){BASE_UNKNOWN};
}

#endif
