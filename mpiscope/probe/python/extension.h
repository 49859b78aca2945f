/* Shared by the files of the Python extension. */
#pragma once

#include <Python.h>

#include "base/compiler.h"
#include "python/python.h"

#if PY_VERSION_HEX < 0x030d0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

extern const struct core *core;

/* frames.c */
void patch_code_dealloc(void);
void restore_code_dealloc(void);
bool has_python_frame(void);
const void *python_state(void);
void read_python_path(struct call_path *path, void **cache, const void *state);
void each_python_frame(frame_visitor *visit);
extern uint32_t code_epoch;

/* arrays.c */
const struct array *array_at(const void *address);
void forget_arrays(void);
int get_buffer(PyObject *object, Py_buffer *view, int flags);
void release_buffer(Py_buffer *view);
void follow_releases(void);
void stop_following_releases(void);

/* module.c */

/* What is saved while Python runs inside an MPI call: the GIL's state, and any exception. */
struct python_entry {
    PyGILState_STATE gil;
    PyObject *type, *value, *traceback;
};

/* False if the interpreter has gone, or is going. */
bool enter_python(struct python_entry *entry);
void leave_python(struct python_entry *entry);
/* Takes the exception that is set, with its traceback. */
PyObject *take_exception(void);
/* For an exception that was meant for the program, such as KeyboardInterrupt. Steals it. */
void raise_in_program(PyObject *exception);

/* call.c */
word run_hook(void *hooks, unsigned function, word *arguments);
