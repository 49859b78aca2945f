/* Native frames: the rank's binaries, their call frame information, and the walk up a stack. */
#pragma once

#include "sampler/remote/process.h"

/* binaries.c */

struct binary {
    /* Its code that the rank has mapped, and what the loader has added to its addresses. */
    uint64_t start, end, bias;
    /* Where its .eh_frame_hdr is, or 0. */
    uint64_t frame_index;
    /* 1 + the number of those before it. It is not used again. */
    uint64_t id;
    bool is_file, is_probe;
    /* Its first bytes, which show when another has taken its place. */
    uint64_t head_address, head[8], turn;
};

/* NULL if there is no code at that address. */
const struct binary *binary_at(struct process *process, uint64_t address);

/* eh_frame.c */

/* The CFA is the caller's stack pointer. A value is in memory AT a place, or is one PLUS an offset.
 */
enum how { SAME, UNKNOWN, UNDEFINED, AT_CFA, AT_REGISTER, REGISTER_PLUS };

struct place {
    uint8_t how, base;
    int32_t offset;
};

/* How to get from one instruction to the caller's registers. */
struct rule {
    uint64_t function;
    struct place cfa, registers[REGISTERS];
    uint8_t return_register;
    bool is_signal_frame;
};

const struct rule *rule_at(struct process *process, const struct binary *binary, uint64_t pc);

/* unwind.c */

struct native_stack {
    uint32_t depth;
    uint64_t frames[MOST_NATIVE_FRAMES + 1];
};

void unwind_capture(struct process *process, const struct capture *capture,
                    struct native_stack *stack);
void unwind_blocked(struct process *process, uint64_t sp, uint64_t pc, bool in_python, bool in_mpi,
                    struct native_stack *stack);
