/* Finds the lines that led to a call, without the GIL: taking it could change how the program's
 * threads take turns, or deadlock them. Only the calling thread changes its own frames, and what is
 * read of their code objects never changes. */
#define Py_BUILD_CORE_MODULE
#include "python/extension.h"

#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

#if PY_VERSION_HEX >= 0x030d0000
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#define INSTRUCTION_OF(frame) ((frame)->instr_ptr)
#define FRAME_OF(state) ((state)->current_frame)
#else
#define CODE_OF(frame) ((frame)->f_code)
#define INSTRUCTION_OF(frame) ((frame)->prev_instr)
#define FRAME_OF(state) ((state)->cframe->current_frame)
#endif

#if PY_VERSION_HEX >= 0x030e0000
#define IS_SHIM(frame) ((frame)->owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030c0000
#define IS_SHIM(frame) ((frame)->owner == FRAME_OWNED_BY_CSTACK)
#else
#define IS_SHIM(frame) false
#endif

enum { CACHED_FRAMES = 4096, CACHED_CODES = 1 << 16, LONGEST_NAME = 4096 };

struct cached {
    const void *instruction;
    uint32_t epoch;
    uint32_t number : 29, is_users : 1, is_packages : 1, runs_cells : 1;
};

/* Frames are cached by the address of an instruction, which Python reuses once its code object is
 * freed. So PyCode_Type.tp_dealloc is patched to raise the epoch, and with that void all caches,
 * when cached code is freed. A reference would need the GIL, and keep the program's memory alive.
 */
uint32_t code_epoch = 1;
static bool cached_codes[CACHED_CODES];
static destructor original_dealloc;

static bool *is_cached(const void *code) {
    return &cached_codes[spread((uintptr_t)code) % CACHED_CODES];
}

static void on_code_dealloc(PyObject *code) {
    if (__atomic_load_n(is_cached(code), __ATOMIC_RELAXED) &&
        __atomic_exchange_n(is_cached(code), false, __ATOMIC_SEQ_CST))
        __atomic_fetch_add(&code_epoch, 1, __ATOMIC_SEQ_CST);
    original_dealloc(code);
}

void patch_code_dealloc(void) {
    if (original_dealloc == NULL || PyCode_Type.tp_dealloc == original_dealloc) {
        original_dealloc = PyCode_Type.tp_dealloc;
        __atomic_store_n(&PyCode_Type.tp_dealloc, on_code_dealloc, __ATOMIC_RELEASE);
    }
}

void restore_code_dealloc(void) {
    if (PyCode_Type.tp_dealloc == on_code_dealloc)
        __atomic_store_n(&PyCode_Type.tp_dealloc, original_dealloc, __ATOMIC_RELEASE);
}

/* PyUnicode_AsUTF8 may allocate, which needs the GIL. */
static const char *to_utf8(PyObject *text, char buffer[LONGEST_NAME]) {
    unsigned char *next = (unsigned char *)buffer;
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++) {
        Py_UCS4 point = PyUnicode_READ(PyUnicode_KIND(text), PyUnicode_DATA(text), i);
        int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
        if ((char *)next + 5 > buffer + LONGEST_NAME)
            break;
        *next++ = (unsigned char)(more == 0 ? point : (0xff80 >> more) | (point >> 6 * more));
        while (more-- > 0)
            *next++ = 0x80 | (point >> 6 * more & 0x3f);
    }
    *next = '\0';
    return buffer;
}

#define TEXT_OF(number) #number
#define STANDARD_LIBRARY(major, minor) "/python" TEXT_OF(major) "." TEXT_OF(minor) "/"

static bool is_installed(PyCodeObject *code) {
    static const char *const places[] = {
        "/site-packages/",
        "/dist-packages/",
        "/lib" STANDARD_LIBRARY(PY_MAJOR_VERSION, PY_MINOR_VERSION),
        "/lib64" STANDARD_LIBRARY(PY_MAJOR_VERSION, PY_MINOR_VERSION),
        "/mpiscope/rank/",
        "/mpiscope/mpit/",
        "<frozen ",
    };
    char file[LONGEST_NAME];
    to_utf8(code->co_filename, file);
    for (size_t i = 0; i < sizeof places / sizeof *places; i++)
        if (strstr(file, places[i]) != NULL)
            return true;
    return false;
}

/* Tracebacks leave out the same frames. From 3.13 on, an incomplete one lies under `__init__`. */
static _PyInterpreterFrame *skip_shims(_PyInterpreterFrame *frame) {
    while (frame != NULL && (IS_SHIM(frame) || _PyFrame_IsIncomplete(frame)))
        frame = frame->previous;
    return frame;
}

/* Text that is run by exec counts as its caller's code. That of `python -c` is the user's. */
static bool is_users(_PyInterpreterFrame *frame) {
    char file[LONGEST_NAME];
    _PyInterpreterFrame *caller = skip_shims(frame->previous);
    if (strcmp(to_utf8(CODE_OF(frame)->co_filename, file), "<string>") == 0 && caller != NULL &&
        strcmp(to_utf8(CODE_OF(frame)->co_name, file), "<module>") == 0)
        return is_users(caller);
    return !is_installed(CODE_OF(frame));
}

static int line_of(_PyInterpreterFrame *frame) {
    int offset = _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
    return PyCode_Addr2Line(CODE_OF(frame), offset);
}

static NOINLINE void classify(struct cached *entry, _PyInterpreterFrame *frame, uint32_t now) {
    char file[LONGEST_NAME], function[LONGEST_NAME];
    PyCodeObject *code = CODE_OF(frame);
    __atomic_store_n(is_cached(code), true, __ATOMIC_SEQ_CST);
    to_utf8(code->co_filename, file);
    to_utf8(code->co_qualname, function);
    int line = line_of(frame);
    *entry = (struct cached){
        INSTRUCTION_OF(frame),
        now,
        .number = core->name_frame(file, line, function),
        .is_users = is_users(frame),
        .is_packages = strstr(file, "-packages/") != NULL,
        .runs_cells = strcmp(function, "InteractiveShell.run_code") == 0 ||
                      strcmp(function, "IPythonParallelKernel.do_apply") == 0,
    };
}

static inline struct cached look_up(struct cached *cache, _PyInterpreterFrame *frame,
                                    uint32_t now) {
    struct cached *entry = &cache[spread((uintptr_t)INSTRUCTION_OF(frame)) % CACHED_FRAMES];
    if (UNLIKELY(entry->instruction != INSTRUCTION_OF(frame) || entry->epoch != now))
        classify(entry, frame, now);
    return *entry;
}

/* While the interpreter shuts down it frees the state of threads that are still running. */
const void *python_state(void) {
    return Py_IsFinalizing() ? NULL : PyGILState_GetThisThreadState();
}

bool has_python_frame(void) {
    const PyThreadState *state = python_state();
    return state != NULL && skip_shims(FRAME_OF(state)) != NULL;
}

void read_python_path(struct call_path *path, void **cache, const void *thread_state) {
    const PyThreadState *state = thread_state;
    if (*cache == NULL && (*cache = calloc(CACHED_FRAMES, sizeof(struct cached))) == NULL) {
        path->has_line = true;
        path->is_known = false;
        return;
    }
    /* The innermost run of the interpreter keeps this on the C stack: from 3.13 on, a shim. */
    const void *on_c_stack = NULL;
#if PY_VERSION_HEX < 0x030d0000
    on_c_stack = read_checked(path, &state->cframe);
#endif
    uint32_t now = LOAD(code_epoch), package = 0;
    unsigned users_depth = 0;
    bool has_users_line = false, in_engine = false;
    _PyInterpreterFrame *frame = (void *)read_checked(path, &FRAME_OF(state));
    for (; frame != NULL; frame = (void *)read_checked(path, &frame->previous)) {
        read_instruction(path, &INSTRUCTION_OF(frame));
        if (IS_SHIM(frame)) {
            on_c_stack = on_c_stack != NULL ? on_c_stack : frame;
            continue;
        }
        if (_PyFrame_IsIncomplete(frame)) {
            STORE(*is_cached(CODE_OF(frame)), true);
            continue;
        }
        struct cached entry = look_up(*cache, frame, now);
        package = entry.is_packages ? entry.number : package;
        if (!path->has_line || (entry.is_users && !has_users_line)) {
            path->line = entry.number;
            path->via = package;
            path->has_line = true;
            has_users_line = entry.is_users;
        }
        if (!(in_engine |= entry.runs_cells)) {
            add_frame(path, &path->python, entry.number);
            users_depth = entry.is_users ? path->python.count : users_depth;
        }
        if (has_users_line && (in_engine || !path->is_known) && on_c_stack != NULL)
            break;
    }
    /* What only starts the user's code, such as runpy or threading, is no part of its path. */
    path->python.count = users_depth > 0 ? users_depth : path->python.count;
    path->native_end = path->has_line ? on_c_stack : NULL;
}

void each_python_frame(frame_visitor *visit) {
    /* A signal's stack may be small. */
    static char file[LONGEST_NAME], function[LONGEST_NAME];
    const PyThreadState *state = python_state();
    _PyInterpreterFrame *frame = state != NULL ? skip_shims(FRAME_OF(state)) : NULL;
    for (int depth = 0; frame != NULL && depth < MAX_PATH_FRAMES; depth++) {
        PyCodeObject *code = CODE_OF(frame);
        visit(to_utf8(code->co_filename, file), to_utf8(code->co_qualname, function),
              (uint32_t)Py_MAX(line_of(frame), 0));
        frame = skip_shims(frame->previous);
    }
}
