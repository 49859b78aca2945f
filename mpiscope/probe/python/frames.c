/* Finds the line that made a call, without the GIL: taking it could change how the program's
 * threads take turns, or deadlock them. Only the calling thread changes its own frames, and what is
 * read of their code objects never changes. */
#define Py_BUILD_CORE_MODULE
#include "python/extension.h"

#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

#include "base/map.h"

#if PY_VERSION_HEX >= 0x030d0000
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#define INSTRUCTION_OF(frame) ((frame)->instr_ptr)
#define FRAME_OF(state) ((state)->current_frame)
#define OFFSETS 0, offsetof(PyThreadState, current_frame), offsetof(_PyInterpreterFrame, instr_ptr)
#else
#define CODE_OF(frame) ((frame)->f_code)
#define INSTRUCTION_OF(frame) ((frame)->prev_instr)
#define FRAME_OF(state) ((state)->cframe->current_frame)
#define OFFSETS                                                                                    \
    offsetof(PyThreadState, cframe), offsetof(_PyCFrame, current_frame),                           \
        offsetof(_PyInterpreterFrame, prev_instr)
#endif

#if PY_VERSION_HEX >= 0x030e0000
#define IS_SHIM(frame) ((frame)->owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030c0000
#define IS_SHIM(frame) ((frame)->owner == FRAME_OWNED_BY_CSTACK)
#else
#define IS_SHIM(frame) false
#endif

enum { CACHED_SITES = 4096, CACHED_CODES = 1 << 16, LONGEST_NAME = 4096 };

struct cached {
    const void *instruction;
    uint32_t epoch;
    uint32_t site : 30, is_users : 1, is_named : 1;
};

/* Sites are cached by the address of an instruction, which Python reuses once its code object is
 * freed. So PyCode_Type.tp_dealloc is patched to raise the epoch, and with that void all caches,
 * when cached code is freed. A reference would need the GIL, and keep the program's memory alive.
 */
static uint32_t epoch = 1;
static bool cached_codes[CACHED_CODES];
static destructor original_dealloc;

const struct python_frames python_frames = {OFFSETS, &epoch};

static bool *is_cached(const void *code) {
    return &cached_codes[spread((uintptr_t)code) % CACHED_CODES];
}

static void on_code_dealloc(PyObject *code) {
    if (__atomic_load_n(is_cached(code), __ATOMIC_RELAXED) &&
        __atomic_exchange_n(is_cached(code), false, __ATOMIC_SEQ_CST))
        __atomic_fetch_add(&epoch, 1, __ATOMIC_SEQ_CST);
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

static NOINLINE void classify(struct cached *entry, _PyInterpreterFrame *frame, uint32_t now) {
    __atomic_store_n(is_cached(CODE_OF(frame)), true, __ATOMIC_SEQ_CST);
    *entry = (struct cached){INSTRUCTION_OF(frame), now, .is_users = is_users(frame)};
}

/* The file of the outermost frame of an installed package, from `inner` out to `site`, or NULL. */
static const char *package_file(_PyInterpreterFrame *inner, _PyInterpreterFrame *site,
                                char file[LONGEST_NAME]) {
    PyObject *found = NULL;
    for (;; inner = skip_shims(inner->previous)) {
        if (strstr(to_utf8(CODE_OF(inner)->co_filename, file), "-packages/") != NULL)
            found = CODE_OF(inner)->co_filename;
        if (inner == site)
            return found != NULL ? to_utf8(found, file) : NULL;
    }
}

static NOINLINE void name(struct cached *entry, _PyInterpreterFrame *frame,
                          _PyInterpreterFrame *innermost, const void *return_address) {
    char file[LONGEST_NAME], caller[LONGEST_NAME], package[LONGEST_NAME];
    PyCodeObject *code = CODE_OF(frame);
    int line = PyCode_Addr2Line(code, _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT));
    entry->site =
        core->name_site(to_utf8(code->co_filename, file), line, to_utf8(code->co_qualname, caller),
                        package_file(innermost, frame, package), return_address);
    entry->is_named = true;
}

static inline struct cached *look_up(struct cached *cache, _PyInterpreterFrame *frame,
                                     uint32_t now) {
    struct cached *entry = &cache[spread((uintptr_t)INSTRUCTION_OF(frame)) % CACHED_SITES];
    if (__builtin_expect(entry->instruction != INSTRUCTION_OF(frame) || entry->epoch != now, 0))
        classify(entry, frame, now);
    return entry;
}

/* While the interpreter shuts down it frees the state of threads that are still running. */
static inline PyThreadState *own_state(void) {
    return Py_IsFinalizing() ? NULL : PyGILState_GetThisThreadState();
}

bool has_python_frame(void) {
    PyThreadState *state = own_state();
    return state != NULL && skip_shims(FRAME_OF(state)) != NULL;
}

struct python_site python_site(void **cache, const void *return_address) {
    PyThreadState *state = own_state();
    _PyInterpreterFrame *innermost = state != NULL ? skip_shims(FRAME_OF(state)) : NULL;
    if (innermost == NULL ||
        (*cache == NULL && (*cache = calloc(CACHED_SITES, sizeof(struct cached))) == NULL))
        return (struct python_site){0};

    uint32_t now = __atomic_load_n(&epoch, __ATOMIC_ACQUIRE);
    _PyInterpreterFrame *frame = innermost;
    struct cached *entry = look_up(*cache, frame, now);
    while (!entry->is_users && frame != NULL) {
        frame = skip_shims(frame->previous);
        entry = look_up(*cache, frame != NULL ? frame : innermost, now);
    }
    if (__builtin_expect(!entry->is_named, 0))
        name(entry, frame != NULL ? frame : innermost, innermost, return_address);
    return (struct python_site){entry->site, frame == FRAME_OF(state) ? state : NULL};
}
