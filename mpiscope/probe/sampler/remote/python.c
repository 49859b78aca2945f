/* Reads a thread's Python frames out of the rank's memory, by this CPython's own headers. */
#define Py_BUILD_CORE_MODULE
#include <Python.h>

#include <internal/pycore_interp.h>
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#include <opcode.h>

#include "sampler/remote/process.h"

#if PY_VERSION_HEX >= 0x030e0000
#define CODE_OF(frame) ((frame)->f_executable.bits & ~(uint64_t)3)
#define IS_SHIM(frame) ((frame)->owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030d0000
#define CODE_OF(frame) ((uint64_t)(frame)->f_executable)
#define IS_SHIM(frame) ((frame)->owner == FRAME_OWNED_BY_CSTACK)
#elif PY_VERSION_HEX >= 0x030c0000
#define CODE_OF(frame) ((uint64_t)(frame)->f_code)
#define IS_SHIM(frame) ((frame)->owner == FRAME_OWNED_BY_CSTACK)
#else
#define CODE_OF(frame) ((uint64_t)(frame)->f_code)
#define IS_SHIM(frame) false
#endif

#if PY_VERSION_HEX >= 0x030d0000
#define INSTRUCTION instr_ptr
#define TO_HOLDER 0
#define TO_FRAME offsetof(PyThreadState, current_frame)
#else
#define INSTRUCTION prev_instr
#define TO_HOLDER offsetof(PyThreadState, cframe)
#define TO_FRAME offsetof(_PyCFrame, current_frame)
#endif

#if PY_VERSION_HEX >= 0x030c0000
#define IS_ROOT(frame) IS_SHIM(frame)
#else
#define IS_ROOT(frame) ((frame)->is_entry && (frame)->owner == FRAME_OWNED_BY_THREAD)
#endif

enum {
    FRAME_BYTES = offsetof(_PyInterpreterFrame, localsplus),
    CODE_BYTES = offsetof(PyCodeObject, co_code_adaptive),
    LONGEST_NAME = 1024,
    LONGEST_TABLE = 1 << 22,
    MOST_CODES = 20000,
    MOST_STATES = 1024,
    MOST_STEPS = 2048,
    /* How often a thread's frame is looked up, and how often each of those is read. */
    LOOKUPS = 4,
    READS = 5,
};

/* What stays the same in a code object, and is unlikely in the next one at its address. */
struct identity {
    uint64_t file, name, table;
    int64_t units, first_line, first_traceable;
};

struct code {
    struct identity identity;
    uint64_t turn, id;
    /* It runs an engine's cell, so the frames outside it are the engine's. */
    bool runs_cell;
    int last_unit, last_line;
    size_t table_bytes;
    uint8_t table[];
};

/* A thread's frames lie one after the other, so one read gets many, as of nearly one instant. */
struct window {
    uint64_t start, end;
    _Alignas(8) char bytes[PAGE + sizeof(_PyInterpreterFrame)];
};

void describe_frames(struct header *header) {
    _Static_assert(offsetof(_PyInterpreterFrame, INSTRUCTION) < 80, "see capture.c");
    header->to_holder = TO_HOLDER;
    header->to_frame = TO_FRAME;
    header->to_instruction = offsetof(_PyInterpreterFrame, INSTRUCTION);
    header->to_previous = offsetof(_PyInterpreterFrame, previous);
}

void forget_codes(struct process *process) {
    for (size_t i = 0; i < process->codes.capacity; i++)
        free(process->codes.entries[i].value);
    map_clear(&process->codes);
    process->code_epoch++;
}

/* Gives the number of characters, or -1. */
static int read_string(const struct process *process, uint64_t address, uint32_t *points) {
    PyASCIIObject head;
    if (!read_memory(process, address, &head, sizeof head) || head.length < 0)
        return -1;
    size_t width = head.state.kind;
    int length = head.length < LONGEST_NAME ? (int)head.length : LONGEST_NAME;
    if (!head.state.compact)
        return 0;
    char data[4 * LONGEST_NAME];
    address += head.state.ascii ? sizeof head : sizeof(PyCompactUnicodeObject);
    if (width < 1 || width > 4 || !read_memory(process, address, data, (size_t)length * width))
        return -1;
    for (int i = 0; i < length; i++) {
        points[i] = 0;
        memcpy(&points[i], data + (size_t)i * width, width);
    }
    return length;
}

static bool ends_with(const uint32_t *points, int length, const char *ending) {
    for (int i = (int)strlen(ending); i-- > 0;)
        if (length == 0 || points[--length] != (uint32_t)ending[i])
            return false;
    return true;
}

static struct code *load_code(struct process *process, const struct identity *identity) {
    uint32_t names[2 * LONGEST_NAME + 1];
    int file = read_string(process, identity->file, names);
    int name = file >= 0 ? read_string(process, identity->name, names + file + 1) : -1;
    uint64_t bytes = read_word(process, identity->table + offsetof(PyVarObject, ob_size));
    struct code *code = name >= 0 && bytes < LONGEST_TABLE ? malloc(sizeof *code + bytes) : NULL;
    if (code == NULL)
        return NULL;
    *code = (struct code){*identity, .last_unit = -1, .table_bytes = bytes};
    if (!read_memory(process, identity->table + offsetof(PyBytesObject, ob_sval), code->table,
                     bytes)) {
        free(code);
        return NULL;
    }
    names[file] = '\0';
    size_t length = (size_t)(file + 1 + name);
    for (size_t i = 0; i < length; i++)
        code->id = hash_with(code->id, names[i]);
    code->id = (code->id | SEGMENT_FRAME_PYTHON) >> SEGMENT_LINE_BITS;
    code->runs_cell = ends_with(names, file, "/mpiscope/rank/cells.py");
    put_message(process, (struct message){MESSAGE_CODE, .id = code->id}, names, 4 * length);
    return code;
}

/* Python reuses the address of a code object, so it is checked anew for each sample. */
static struct code *code_at(struct process *process, uint64_t address) {
    struct code *code = map_get(&process->codes, address);
    if (code != NULL && code->turn == process->turn)
        return code;
    PyCodeObject object;
    if (!read_memory(process, address, &object, CODE_BYTES) ||
        (uint64_t)object.ob_base.ob_base.ob_type != process->header->python_code_type)
        return NULL;
    struct identity identity = {(uint64_t)object.co_filename,  (uint64_t)object.co_qualname,
                                (uint64_t)object.co_linetable, object.ob_base.ob_size,
                                object.co_firstlineno,         object._co_firsttraceable};
    if (code == NULL || memcmp(&code->identity, &identity, sizeof identity) != 0) {
        process->code_epoch += code != NULL;
        free(map_take(&process->codes, address));
        if (process->codes.count >= MOST_CODES)
            forget_codes(process);
        code = load_code(process, &identity);
        if (code == NULL || !map_put(&process->codes, address, code)) {
            free(code);
            return NULL;
        }
    }
    code->turn = process->turn;
    return code;
}

static int signed_varint(const uint8_t *next, const uint8_t *end) {
    unsigned value = 0;
    for (int shift = 0; next < end && shift < 30; shift += 6) {
        value |= (*next & 63u) << shift;
        if (!(*next++ & 64))
            break;
    }
    return value & 1 ? -(int)(value >> 1) : (int)(value >> 1);
}

/* CPython's InternalDocs/code_objects.md has the format. An instruction that the compiler has added
 * has no line, and counts under the one before it. */
static int line_at(struct code *code, int unit) {
    enum { ONE_LINE = 10, NO_COLUMNS = 13, LONG = 14 };
    if (unit == code->last_unit)
        return code->last_line;
    int64_t line = code->identity.first_line;
    const uint8_t *next = code->table, *end = next + code->table_bytes;
    for (int passed = 0; next < end && passed <= unit; next++) {
        if (*next < 128)
            continue;
        int form = *next >> 3 & 15;
        passed += (*next & 7) + 1;
        if (form == NO_COLUMNS || form == LONG)
            line += signed_varint(next + 1, end);
        else if (form >= ONE_LINE && form < NO_COLUMNS)
            line += form - ONE_LINE;
    }
    code->last_unit = unit;
    return code->last_line = line > 0 && line >> SEGMENT_LINE_BITS == 0 ? (int)line : 0;
}

static const _PyInterpreterFrame *frame_at(const struct process *process, struct window *window,
                                           uint64_t address) {
    if (address % 8 != 0 || address > INT64_MAX)
        return NULL;
    if (address < window->start || address + FRAME_BYTES > window->end) {
        window->start = address & -(uint64_t)PAGE;
        window->end = address + FRAME_BYTES;
        if (!read_memory(process, window->start, window->bytes, window->end - window->start))
            return NULL;
    }
    return (const _PyInterpreterFrame *)(window->bytes + (address - window->start));
}

/* Whether the frame is still the innermost: it has not returned, nor called another. */
static bool is_executing(const struct process *process UNUSED, const _PyInterpreterFrame *frame) {
#if PY_VERSION_HEX >= 0x030e0000
    uint8_t opcode;
    return read_memory(process, (uint64_t)frame->instr_ptr, &opcode, 1) && opcode != RETURN_VALUE &&
           opcode != YIELD_VALUE;
#else
    return frame->stacktop < 0;
#endif
}

static bool walk(struct process *process, uint64_t address, bool must_execute, struct stack *stack,
                 uint64_t *key) {
    struct window window;
    window.start = window.end = *key = stack->depth = 0;
    bool in_engine = false;
    for (int count = 0; !in_engine || count < KEY_FRAMES; count++) {
        const _PyInterpreterFrame *frame = frame_at(process, &window, address);
        if (frame == NULL || frame->owner == FRAME_OWNED_BY_FRAME_OBJECT ||
            (count == 0 && must_execute && !is_executing(process, frame)))
            return false;
        if (count < KEY_FRAMES)
            *key = hash_with(*key, (uint64_t)frame->INSTRUCTION);
        if (!IS_SHIM(frame) && !in_engine) {
            struct code *code = code_at(process, CODE_OF(frame));
            int64_t unit =
                (int64_t)((uint64_t)frame->INSTRUCTION - CODE_OF(frame) - CODE_BYTES) / 2;
            if (code == NULL || unit < -1 || unit >= code->identity.units)
                return false;
            /* Tracebacks, too, leave out a frame that has not begun. */
            bool has_begun =
                unit >= code->identity.first_traceable || frame->owner == FRAME_OWNED_BY_GENERATOR;
            bool recurses = stack->depth > 0 &&
                            stack->frames[stack->depth - 1] >> SEGMENT_LINE_BITS == code->id;
            if (has_begun && !recurses)
                stack->frames[stack->depth++] = code->id << SEGMENT_LINE_BITS |
                                                (uint64_t)line_at(code, unit > 0 ? (int)unit : 0);
            in_engine = code->runs_cell;
        }
        /* A generator that has yielded meanwhile leads nowhere. */
        if (frame->previous == NULL)
            return IS_ROOT(frame);
        if (stack->depth == MOST_PYTHON_FRAMES || count == MOST_STEPS) {
            stack->frames[stack->depth++] = SEGMENT_FRAME_MORE;
            break;
        }
        address = (uint64_t)frame->previous;
    }
    return true;
}

/* 0 unless the state is that thread's and has a frame. */
static uint64_t innermost_frame(const struct process *process, uint64_t address, int tid,
                                uint64_t *next) {
    PyThreadState state;
    *next = 0;
    if (address == 0 || !read_memory(process, address, &state, sizeof state))
        return 0;
    *next = (uint64_t)state.next;
    if (state.native_thread_id != (unsigned long)tid)
        return 0;
#if PY_VERSION_HEX >= 0x030d0000
    return (uint64_t)state.current_frame;
#else
    /* The holder lies on the C stack, and may be gone already. Such a read is torn. */
    uint64_t frame = read_word(process, (uint64_t)state.cframe + TO_FRAME);
    bool is_outermost = (uint64_t)state.cframe - address == offsetof(PyThreadState, root_cframe);
    return frame != 0 || is_outermost ? frame : 1;
#endif
}

static uint64_t find_frame(const struct process *process, int tid, uint64_t *state) {
    uint64_t next, frame = innermost_frame(process, *state, tid, &next);
    if (frame != 0)
        return frame;
    *state = read_word(process, process->header->python_interpreter +
                                    offsetof(PyInterpreterState, threads.head));
    for (int i = 0; i < MOST_STATES && *state != 0; i++, *state = next)
        if ((frame = innermost_frame(process, *state, tid, &next)) != 0)
            return frame;
    return *state = 0;
}

/* Short functions come and go faster than they can be read. To start afresh after each torn read
 * would favour their callers, so it first waits for a frame at the same depth. */
bool read_python(struct process *process, int tid, uint64_t *state, bool runs, struct stack *stack,
                 uint64_t *key) {
    stack->depth = 0;
    if (process->header->python_version != PY_VERSION_HEX >> 16)
        return true;
    for (int lookup = 1; lookup <= LOOKUPS; lookup++) {
        uint64_t frame = find_frame(process, tid, state);
        stack->depth = 0;
        if (frame == 0)
            return true;
        /* A frame that frees its variables is no longer executing, and that may take long. */
        for (int attempt = 0; attempt < READS; attempt++)
            if (walk(process, frame, runs && lookup < LOOKUPS - 1, stack, key))
                return true;
    }
    stack->depth = 0;
    return false;
}
