/* Where buffers are checked: the order, the size and the owner of what mpi4py is given, and when
 * that owner is freed. MPI itself sees only an address. */
#include "python/extension.h"

enum { REMEMBERED = 4, NUMPY_OWNS_DATA = 4 };

/* The start of a NumPy array, which is the same in all its versions. */
struct numpy_array {
    PyObject_HEAD char *data;
    int dimension_count;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
};

/* What the calling thread has given to mpi4py, the latest first. */
static __thread struct {
    const void *address;
    struct array array;
} given[REMEMBERED];

/* The types whose objects own memory, each once it has been seen. */
enum { BYTES, BYTEARRAY, NUMPY, ARRAY, OWNER_TYPES };
static const char *const owner_names[] = {"bytes", "bytearray", "numpy.ndarray", "array.array"};
static struct {
    PyTypeObject *type;
    destructor original;
} owners[OWNER_TYPES];

static void release(PyObject *object, int kind) {
    /* Pickles reach MPI without the buffer protocol, so they are known by their address. The
     * struct's own size would count padding, where the allocator may have put the next block. */
    size_t bytes = kind == BYTES ? offsetof(PyBytesObject, ob_sval) + (size_t)Py_SIZE(object) : 0;
    core->on_release(object, bytes, Py_IsFinalizing() ? NULL : __builtin_return_address(0));
    owners[kind].original(object);
}

#define DEALLOC(kind)                                                                              \
    static void dealloc_##kind(PyObject *object) {                                                 \
        release(object, kind);                                                                     \
    }
DEALLOC(BYTES)
DEALLOC(BYTEARRAY)
DEALLOC(NUMPY)
DEALLOC(ARRAY)
static const destructor deallocs[] = {dealloc_BYTES, dealloc_BYTEARRAY, dealloc_NUMPY,
                                      dealloc_ARRAY};

static void patch(int kind, PyTypeObject *type) {
    if (owners[kind].type != NULL && type->tp_dealloc != owners[kind].original)
        return;
    owners[kind].type = type;
    owners[kind].original = type->tp_dealloc;
    STORE(type->tp_dealloc, deallocs[kind]);
}

void follow_releases(void) {
    patch(BYTES, &PyBytes_Type);
}

void stop_following_releases(void) {
    for (int kind = 0; kind < OWNER_TYPES; kind++)
        if (owners[kind].type != NULL && owners[kind].type->tp_dealloc == deallocs[kind])
            STORE(owners[kind].type->tp_dealloc, owners[kind].original);
}

/* OWNER_TYPES for any other object. */
static int kind_of(PyObject *object) {
    for (PyTypeObject *type = Py_TYPE(object); type != NULL; type = type->tp_base) {
        for (int kind = 0; kind < OWNER_TYPES; kind++) {
            if (owners[kind].type == NULL && strcmp(type->tp_name, owner_names[kind]) == 0)
                patch(kind, (PyTypeObject *)Py_NewRef(type));
            if (owners[kind].type == type)
                return patch(kind, type), kind;
        }
    }
    return OWNER_TYPES;
}

/* A slice is often given with a datatype that reaches on into the rest of its array. */
static void find_owner(PyObject *object, const Py_buffer *given_view, struct array *array) {
    int kind;
    const struct numpy_array *numpy;
    while ((kind = kind_of(object)) == NUMPY &&
           !((numpy = (struct numpy_array *)object)->flags & NUMPY_OWNS_DATA))
        if ((object = numpy->base) == NULL)
            return;
    Py_buffer view = *given_view;
    if (kind == OWNER_TYPES)
        return;
    if (object != given_view->obj) {
        /* The type's own function, since a subclass may have one in Python. */
        if (owners[kind].type->tp_as_buffer->bf_getbuffer(object, &view, PyBUF_STRIDES) != 0) {
            PyErr_Clear();
            return;
        }
    }
    array->owner = object;
    array->end = (const char *)view.buf + view.len;
    if (object != given_view->obj)
        PyBuffer_Release(&view);
}

static void describe_layout(const Py_buffer *view, struct array *array) {
    if (view->ndim < 2 || view->shape == NULL || view->strides == NULL)
        return;
    bool in_c = PyBuffer_IsContiguous(view, 'C'), in_fortran = PyBuffer_IsContiguous(view, 'F');
    size_t length = 0, room = sizeof array->layout;
    for (int i = 0; in_c != in_fortran && i < view->ndim && length < room; i++)
        length += (size_t)snprintf(array->layout + length, room - length, "%c%zd",
                                   i > 0  ? 'x'
                                   : in_c ? 'C'
                                          : 'F',
                                   view->shape[i]);
    if (length >= room)
        array->layout[0] = '\0';
}

int get_buffer(PyObject *object, Py_buffer *view, int flags) {
    int result = PyObject_GetBuffer(object, view, flags);
    if (result != 0)
        return result;
    memmove(given + 1, given, sizeof given - sizeof *given);
    given[0].address = view->buf;
    given[0].array = (struct array){.bytes = (size_t)view->len};
    describe_layout(view, &given[0].array);
    find_owner(object, view, &given[0].array);
    return 0;
}

void release_buffer(Py_buffer *view) {
    for (int i = 0; i < REMEMBERED; i++)
        if (given[i].address == view->buf)
            given[i].address = NULL;
    PyBuffer_Release(view);
}

const struct array *array_at(const void *address) {
    for (int i = 0; address != NULL && i < REMEMBERED; i++)
        if (given[i].address == address)
            return &given[i].array;
    return NULL;
}

void forget_arrays(void) {
    for (int i = 0; i < REMEMBERED; i++)
        given[i].address = NULL;
}
