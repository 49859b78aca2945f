/* The extension's entry point for the core, which loads it with dlopen, and calls into the agent.
 */
#include "python/extension.h"

const struct core *core;

bool enter_python(struct python_entry *entry) {
    if (!Py_IsInitialized() || Py_IsFinalizing())
        return false;
    entry->gil = PyGILState_Ensure();
    PyErr_Fetch(&entry->type, &entry->value, &entry->traceback);
    return true;
}

void leave_python(struct python_entry *entry) {
    PyErr_Restore(entry->type, entry->value, entry->traceback);
    PyGILState_Release(entry->gil);
}

PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback != NULL)
        PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

static int raise_now(void *exception) {
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
    return -1;
}

/* Signal handlers run on the main thread, so that is where such an exception came from. */
void raise_in_program(PyObject *exception) {
    PyException_SetTraceback(exception, Py_None);
    if (Py_AddPendingCall(raise_now, exception) != 0)
        Py_DECREF(exception);
}

/* The program may run in an environment where mpiscope is not installed. The rank's side of it
 * needs no other package, so it is then loaded from where the launcher has it. */
static const char find_agent[] =
    "import importlib, importlib.util, os, sys\n"
    "home = os.environ.get('MPISCOPE_PACKAGE')\n"
    "if home and 'mpiscope' not in sys.modules:\n"
    "    spec = importlib.util.spec_from_file_location('mpiscope', home + '/__init__.py')\n"
    "    sys.modules['mpiscope'] = importlib.util.module_from_spec(spec)\n"
    "    spec.loader.exec_module(sys.modules['mpiscope'])\n"
    "receiver = importlib.import_module('mpiscope.rank.probe').on_event\n";

static PyObject *agent_receiver(void) {
    static PyObject *receiver;
    if (receiver != NULL)
        return receiver;
    PyObject *names = Py_BuildValue("{sO}", "__builtins__", PyEval_GetBuiltins());
    PyObject *result = names ? PyRun_String(find_agent, Py_file_input, names, names) : NULL;
    if (result != NULL)
        receiver = Py_XNewRef(PyDict_GetItemString(names, "receiver"));
    Py_XDECREF(result);
    Py_XDECREF(names);
    return receiver;
}

static bool call_agent(const char *event, int64_t number, const char *text) {
    static bool unavailable;
    struct python_entry entry;
    if (unavailable || !enter_python(&entry))
        return false;
    PyObject *receiver = agent_receiver();
    PyObject *result = receiver != NULL
                           ? PyObject_CallFunction(receiver, "sLz", event, (long long)number, text)
                           : NULL;
    if (result == NULL && PyErr_ExceptionMatches(PyExc_Exception)) {
        unavailable = receiver == NULL;
        PyObject *exception = take_exception();
        PySys_FormatStderr("mpiscope: the agent failed: %R\n", exception);
        Py_DECREF(exception);
    } else if (result == NULL) {
        raise_in_program(take_exception());
    }
    Py_XDECREF(result);
    leave_python(&entry);
    return result != NULL;
}

static void *release_gil(void) {
    return Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : NULL;
}

static void take_gil(void *state) {
    PyEval_RestoreThread(state);
}

static void stop(void) {
    restore_code_dealloc();
    stop_following_releases();
}

EXPORT const struct python *mpiscope_python(const struct core *given) {
    static const struct python python = {
        .state = python_state,
        .read_path = read_python_path,
        .has_frame = has_python_frame,
        .each_frame = each_python_frame,
        .array_at = array_at,
        .forget_arrays = forget_arrays,
        .get_buffer = (any_function *)get_buffer,
        .release_buffer = (any_function *)release_buffer,
        .follow_releases = follow_releases,
        .code_epoch = &code_epoch,
        .release_gil = release_gil,
        .take_gil = take_gil,
        .call_agent = call_agent,
        .run_hook = run_hook,
        .stop = stop,
    };
    core = given;
    patch_code_dealloc();
    return &python;
}
