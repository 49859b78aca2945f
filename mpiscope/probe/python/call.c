/* The `call` that a Python tool's hook is given. */
#include "python/extension.h"

struct call {
    PyObject ob_base;
    const struct function *function;
    word *arguments; /* NULL once the hook has returned */
    PyObject *args;  /* made on first use */
    PyThreadState *thread;
    bool releases_gil, proceeded;
    word result;
};

static PyObject *function_names[FN_COUNT], *argument_names[FN_COUNT][MAX_ARGUMENTS];

static PyObject *interned(PyObject **cache, const char *text) {
    if (*cache == NULL)
        *cache = PyUnicode_InternFromString(text);
    return *cache;
}

static PyObject *name_of(const struct call *call, int index) {
    return interned(&argument_names[call->function - core->functions][index],
                    call->function->arguments[index].name);
}

static size_t handle_bytes(const struct argument *argument) {
    return strncmp(argument->type, "MPI_File", 8) == 0 ? sizeof(void *) : core->handle_bytes;
}

static PyObject *from_word(const struct argument *argument, word value) {
    if (argument->kind == ARGUMENT_TEXT && value != 0)
        return PyUnicode_DecodeFSDefault((const char *)value);
    if (argument->kind == ARGUMENT_HANDLE && handle_bytes(argument) == sizeof(int))
        return PyLong_FromUnsignedLong((unsigned)value);
    return PyLong_FromSsize_t(value);
}

static bool is_usable(const struct call *call) {
    if (call->arguments == NULL || call->thread != PyThreadState_Get())
        PyErr_SetString(PyExc_RuntimeError,
                        "A call can be used only inside its hook, on its thread.");
    return !PyErr_Occurred();
}

static PyObject *get_args(PyObject *self, void *context UNUSED) {
    struct call *call = (struct call *)self;
    if (call->args != NULL || !is_usable(call))
        return Py_XNewRef(call->args);
    PyObject *args = PyDict_New();
    for (int i = 0; args != NULL && i < call->function->argument_count; i++) {
        PyObject *value = from_word(&call->function->arguments[i], call->arguments[i]);
        if (value == NULL || name_of(call, i) == NULL ||
            PyDict_SetItem(args, name_of(call, i), value))
            Py_CLEAR(args);
        Py_XDECREF(value);
    }
    return Py_XNewRef(call->args = args);
}

static PyObject *function_name(const struct call *call) {
    unsigned plain = call->function->plain;
    return interned(&function_names[plain], core->functions[plain].name);
}

static PyObject *get_function(PyObject *self, void *context UNUSED) {
    return Py_XNewRef(function_name((struct call *)self));
}

/* `kept` holds the text that the word points to. */
static bool to_word(const struct argument *argument, PyObject *value, word *out, PyObject **kept) {
    if (argument->kind == ARGUMENT_TEXT && PyUnicode_Check(value)) {
        *kept = PyUnicode_EncodeFSDefault(value);
        *out = *kept != NULL ? (word)PyBytes_AS_STRING(*kept) : 0;
        return *kept != NULL;
    }
    if (argument->kind == ARGUMENT_HANDLE && !PyLong_Check(value))
        value = *kept = PyObject_GetAttrString(value, "handle");
    *out = value != NULL ? (word)PyLong_AsLongLong(value) : -1;
    if (!PyErr_Occurred() && (argument->kind != ARGUMENT_INT || *out == (int)*out))
        return true;
    PyErr_Format(PyExc_TypeError, "args['%s'] must be a value for C's %s%s.", argument->name,
                 argument->type, argument->kind >= ARGUMENT_POINTER ? ": an address" : "");
    return false;
}

static bool read_args(struct call *call, word *arguments, PyObject **kept) {
    int count = call->function->argument_count;
    memcpy(arguments, call->arguments, (size_t)count * sizeof *arguments);
    for (int i = 0; call->args != NULL && i < count; i++) {
        PyObject *value = PyDict_GetItem(call->args, name_of(call, i));
        if (value == NULL || PyDict_GET_SIZE(call->args) != count) {
            PyErr_Format(PyExc_KeyError, "args must keep exactly the arguments of %s, but has %R.",
                         call->function->name, call->args);
            return false;
        }
        if (!to_word(&call->function->arguments[i], value, &arguments[i], &kept[i]))
            return false;
    }
    return true;
}

/* The library runs with the GIL only if the program called it so. */
static void forward(struct call *call, const word *arguments) {
    call->proceeded = true;
    PyThreadState *state = call->releases_gil ? PyEval_SaveThread() : NULL;
    call->result = call->function->invoke(arguments);
    if (state != NULL)
        PyEval_RestoreThread(state);
}

static PyObject *proceed(PyObject *self, PyObject *context UNUSED) {
    struct call *call = (struct call *)self;
    if (!is_usable(call))
        return NULL;
    if (call->proceeded)
        return PyErr_Format(PyExc_RuntimeError, "%s has proceeded already.", call->function->name);
    word arguments[MAX_ARGUMENTS];
    PyObject *kept[MAX_ARGUMENTS] = {0};
    if (read_args(call, arguments, kept))
        forward(call, arguments);
    for (int i = 0; i < call->function->argument_count; i++)
        Py_XDECREF(kept[i]);
    return call->proceeded ? PyLong_FromSsize_t(call->result) : NULL;
}

static PyObject *read_through(const struct argument *argument, const void *address) {
    const char *type = argument->type;
    if (strcmp(type, "MPI_Status*") == 0) {
        int64_t fields[3];
        if (address == core->status_ignore)
            Py_RETURN_NONE;
        core->describe_status(address, fields);
        return Py_BuildValue("{sLsLsL}", "source", (long long)fields[0], "tag",
                             (long long)fields[1], "bytes", (long long)fields[2]);
    }
    if (strcmp(type, "int*") == 0)
        return PyLong_FromLong(*(const int *)address);
    if (!strcmp(type, "MPI_Count*") || !strcmp(type, "MPI_Aint*") || !strcmp(type, "MPI_Offset*"))
        return PyLong_FromLongLong(*(const int64_t *)address);
    if (argument->kind != ARGUMENT_HANDLE_POINTER)
        return PyErr_Format(PyExc_TypeError, "%s is a %s, which only ctypes can read.",
                            argument->name, type);
    return PyLong_FromUnsignedLongLong(handle_bytes(argument) == sizeof(int)
                                           ? *(const unsigned *)address
                                           : *(const uintptr_t *)address);
}

static PyObject *output(PyObject *self, PyObject *name) {
    struct call *call = (struct call *)self;
    const char *wanted = is_usable(call) ? PyUnicode_AsUTF8(name) : NULL;
    if (wanted == NULL)
        return NULL;
    for (int i = 0; i < call->function->argument_count; i++) {
        const struct argument *argument = &call->function->arguments[i];
        if (strcmp(argument->name, wanted) != 0 || argument->kind < ARGUMENT_POINTER)
            continue;
        if (call->arguments[i] == 0)
            Py_RETURN_NONE;
        return read_through(argument, (const void *)call->arguments[i]);
    }
    return PyErr_Format(PyExc_KeyError, "%s has no output %R.", call->function->name, name);
}

static void free_call(PyObject *self) {
    Py_XDECREF(((struct call *)self)->args);
    PyObject_Free(self);
}

static PyGetSetDef attributes[] = {
    {"function", get_function, NULL, "The function's name, without _c.", NULL},
    {"args", get_args, NULL, "The arguments by name. Changes count when the call proceeds.", NULL},
    {0}};

static PyMethodDef methods[] = {
    {"proceed", proceed, METH_NOARGS, "Passes the call down the stack, and returns its result."},
    {"output", output, METH_O, "The value that an output argument points to."},
    {0}};

static PyTypeObject call_type = {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "mpiscope.Call",
                                 .tp_basicsize = sizeof(struct call),
                                 .tp_dealloc = free_call,
                                 .tp_flags = Py_TPFLAGS_DEFAULT,
                                 .tp_getset = attributes,
                                 .tp_methods = methods};

/* Under the key None the dictionary has what to call when a hook raises. */
static void report_failure(PyObject *hooks, PyObject *exception) {
    PyObject *reported = PyObject_CallOneArg(PyDict_GetItem(hooks, Py_None), exception);
    if (reported == NULL)
        PyErr_Clear();
    Py_XDECREF(reported);
    Py_DECREF(exception);
}

static void call_hook(PyObject *hooks, struct call *call) {
    PyObject *hook = PyDict_GetItem(hooks, function_name(call));
    PyObject *returned = PyObject_CallOneArg(hook, (PyObject *)call);
    if (returned != NULL && returned != Py_None) {
        word result = PyLong_Check(returned) ? PyLong_AsSsize_t(returned) : -1;
        if (PyLong_Check(returned) && !PyErr_Occurred())
            call->result = result;
        else
            PyErr_Format(PyExc_TypeError,
                         "The hook for %s returned %R; return call.proceed(), an "
                         "MPI error code or None.",
                         call->function->name, returned);
    }
    Py_XDECREF(returned);
    if (!PyErr_Occurred())
        return;
    bool for_program = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    PyObject *exception = take_exception();
    /* Before the call goes on, which may block. */
    if (!for_program)
        report_failure(hooks, exception);
    if (!call->proceeded)
        forward(call, call->arguments);
    if (for_program)
        raise_in_program(exception);
}

word run_hook(void *hooks, unsigned function, word *arguments) {
    struct python_entry entry;
    if (!enter_python(&entry))
        return core->functions[function].invoke(arguments);
    bool ready = (call_type.tp_flags & Py_TPFLAGS_READY) || PyType_Ready(&call_type) == 0;
    struct call *call = ready ? PyObject_New(struct call, &call_type) : NULL;
    if (call == NULL) {
        leave_python(&entry);
        return core->functions[function].invoke(arguments);
    }
    *call = (struct call){.ob_base = call->ob_base,
                          .function = &core->functions[function],
                          .arguments = arguments,
                          .thread = PyThreadState_Get(),
                          .releases_gil = entry.gil == PyGILState_UNLOCKED};
    call_hook(hooks, call);
    word result = call->result;
    call->arguments = NULL;
    Py_DECREF(call);
    leave_python(&entry);
    return result;
}
