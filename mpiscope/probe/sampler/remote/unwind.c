/* Walks up a native stack: a copy that the rank has captured, or that of a blocked thread. */
#include <string.h>

#include "sampler/remote/native.h"

enum { MOST_STEPS = 256, LONGEST_SEARCH = 1 << 18, MOST_CANDIDATES = 200 };

struct walk {
    struct process *process;
    uint64_t pc, registers[REGISTERS], known;
    bool in_python, in_mpi;
    /* The part of the stack that is at hand. With a `page` to read into, all of it can be had. */
    const uint8_t *bytes;
    uint64_t start, end;
    uint8_t *page;
};

static bool read_stack(struct walk *walk, uint64_t address, uint64_t *value) {
    if (address % 8 != 0)
        return false;
    if (address < walk->start || address >= walk->end) {
        if (walk->page == NULL)
            return false;
        walk->start = walk->end = address & -(uint64_t)PAGE;
        if (!read_memory(walk->process, walk->start, walk->page, PAGE))
            return false;
        walk->end += PAGE;
    }
    memcpy(value, walk->bytes + (address - walk->start), sizeof *value);
    return true;
}

static bool is_known(const struct walk *walk, int number) {
    return walk->known >> number & 1;
}

static bool evaluate(struct walk *walk, struct place place, uint64_t cfa, uint64_t *value) {
    if (place.how == AT_CFA)
        return read_stack(walk, cfa + (uint64_t)place.offset, value);
    if ((place.how != AT_REGISTER && place.how != REGISTER_PLUS) || !is_known(walk, place.base))
        return false;
    *value = walk->registers[place.base] + (uint64_t)place.offset;
    return place.how == REGISTER_PLUS || read_stack(walk, *value, value);
}

#if defined(__x86_64__)
/* Where the jump or call that ends at `end` leads, if it is `ff /opcode` through a table. */
static uint64_t through_table(const struct process *process, uint64_t end, const uint8_t code[6],
                              uint8_t opcode) {
    int32_t distance;
    memcpy(&distance, code + 2, sizeof distance);
    return code[0] == 0xff && code[1] == opcode ? read_word(process, end + (uint64_t)distance) : 0;
}

static bool returns_from(const struct process *process, uint64_t address, uint64_t function) {
    uint8_t call[6], stub[11];
    int32_t distance;
    if (!read_memory(process, address - sizeof call, call, sizeof call))
        return false;
    if (call[1] != 0xe8)
        return through_table(process, address, call, 0x15) == function;
    memcpy(&distance, call + 2, sizeof distance);
    uint64_t target = address + (uint64_t)distance;
    if (target == function || !read_memory(process, target, stub, sizeof stub))
        return target == function;
    /* A stub of the procedure linkage table may begin with endbr64 and bnd. */
    size_t skip = stub[0] == 0xf3 ? 4 : 0;
    skip += stub[skip] == 0xf2;
    return through_table(process, target + skip + 6, stub + skip, 0x25) == function;
}

/* The kernel shows no frame pointer of a blocked thread. It points just below the return address,
 * which is the first word on the stack that follows a call of this very function. */
static void find_frame_pointer(struct walk *walk, const struct rule *rule) {
    uint64_t start = (walk->registers[STACK_POINTER] + 15) & -(uint64_t)16, word;
    int candidates = 0;
    for (uint64_t at = start; at < start + LONGEST_SEARCH && candidates < MOST_CANDIDATES &&
                              read_stack(walk, at + 8, &word);
         at += 16) {
        if (word < 1 << 22 || word >> 47 != 0)
            continue;
        candidates++;
        if (returns_from(walk->process, word, rule->function)) {
            walk->registers[FRAME_POINTER] = at;
            walk->known |= 1 << FRAME_POINTER;
            return;
        }
    }
}
#else
static void find_frame_pointer(struct walk *walk UNUSED, const struct rule *rule UNUSED) {}
#endif

/* Moves to the caller, whose `pc` is 0 past the outermost frame. */
static bool step(struct walk *walk, const struct rule *rule) {
    uint64_t cfa, registers[REGISTERS], known = 0;
    if (rule->registers[rule->return_register].how == UNDEFINED) {
        walk->pc = 0;
        return true;
    }
    if (rule->cfa.base == FRAME_POINTER && !is_known(walk, FRAME_POINTER))
        find_frame_pointer(walk, rule);
    if (!evaluate(walk, rule->cfa, 0, &cfa) ||
        (cfa < walk->registers[STACK_POINTER] && !rule->is_signal_frame))
        return false;
    for (int i = 0; i < REGISTERS; i++) {
        registers[i] = walk->registers[i];
        bool has_value = rule->registers[i].how == SAME
                             ? is_known(walk, i)
                             : evaluate(walk, rule->registers[i], cfa, &registers[i]);
        known |= (uint64_t)has_value << i;
    }
    registers[STACK_POINTER] = cfa;
    memcpy(walk->registers, registers, sizeof registers);
    walk->known = known | UINT64_C(1) << STACK_POINTER;
    /* The highest bits may hold a signature. */
    walk->pc = registers[rule->return_register] << 16 >> 16;
    return is_known(walk, rule->return_register);
}

static void push(struct native_stack *stack, uint64_t frame) {
    stack->frames[stack->depth] = stack->depth < MOST_NATIVE_FRAMES ? frame : SEGMENT_FRAME_MORE;
    stack->depth++;
}

static void unwind(struct walk *walk, struct native_stack *stack) {
    const struct header *header = walk->process->header;
    /* An interrupted instruction is written as if it were the call before a return address. */
    bool interrupted = true, in_library = walk->in_mpi;
    stack->depth = 0;
    for (int steps = 0; stack->depth <= MOST_NATIVE_FRAMES && walk->pc != 0; steps++) {
        uint64_t pc = walk->pc - !interrupted;
        if (pc >= header->python_start && pc < header->python_end) {
            stack->depth = in_library ? 0 : stack->depth;
            if (!walk->in_python)
                push(stack, SEGMENT_FRAME_INTERPRETER);
            return;
        }
        const struct binary *binary = steps < MOST_STEPS ? binary_at(walk->process, pc) : NULL;
        if (binary != NULL && binary->is_probe && walk->in_mpi) {
            stack->depth = 0;
            in_library = false;
        } else if (binary != NULL && !binary->is_probe && !in_library) {
            uint64_t offset = binary->is_file ? pc + 1 - binary->bias : 0;
            uint64_t mask = (UINT64_C(1) << SEGMENT_OFFSET_BITS) - 1;
            push(stack, binary->id << SEGMENT_OFFSET_BITS | (offset & mask));
        }
        const struct rule *rule = binary != NULL ? rule_at(walk->process, binary, pc) : NULL;
        if (rule == NULL || !step(walk, rule)) {
            if (stack->depth > 0 && stack->depth <= MOST_NATIVE_FRAMES && !walk->in_python)
                push(stack, SEGMENT_FRAME_MORE);
            return;
        }
        interrupted = rule->is_signal_frame;
    }
}

void unwind_capture(struct process *process, const struct capture *capture,
                    struct native_stack *stack) {
    struct walk walk = {process, capture->pc, .known = UINT64_MAX, .bytes = capture->stack};
    uint32_t bytes = LOAD(capture->stack_bytes);
    memcpy(walk.registers, capture->registers, sizeof walk.registers);
    walk.in_python = capture->in_python;
    walk.in_mpi = capture->in_mpi;
    walk.start = walk.registers[STACK_POINTER] - RED_ZONE;
    walk.end =
        walk.start + (bytes <= sizeof capture->stack && walk.start % 8 == 0 ? bytes & -8u : 0);
    unwind(&walk, stack);
}

void unwind_blocked(struct process *process, uint64_t sp, uint64_t pc, bool in_python, bool in_mpi,
                    struct native_stack *stack) {
    uint8_t page[PAGE];
    struct walk walk = {process, pc, .known = UINT64_C(1) << STACK_POINTER, in_python, in_mpi};
    walk.registers[STACK_POINTER] = sp;
    walk.bytes = walk.page = page;
    unwind(&walk, stack);
}
