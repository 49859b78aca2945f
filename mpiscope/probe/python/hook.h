/* Shared by the files of the Python hook. */
#pragma once

#include <Python.h>

#include "python/python.h"

#if PY_VERSION_HEX < 0x030d0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

extern const struct core *core;

/* frames.c */
void start_watching_code(void);
void stop_watching_code(void);
struct python_site python_site(void **cache);
extern const struct python_frames python_frames;

/* module.c */

/* A visit to Python from inside an MPI call, which leaves the program's own exception as it was. */
struct visit {
    PyGILState_STATE gil;
    PyObject *type, *value, *traceback;
};

/* False if the interpreter has gone, or is going. */
bool begin_visit(struct visit *visit);
void end_visit(struct visit *visit);
/* Takes the exception that is set, with its traceback. */
PyObject *take_exception(void);
/* For an exception that was meant for the program, such as KeyboardInterrupt. Steals it. */
void raise_in_program(PyObject *exception);

/* call.c */
word run_hook(void *hooks, unsigned function, word *arguments);
