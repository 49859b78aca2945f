/* The library calls error handlers and attributes' callbacks with the substitute, where the program
 * expects MPI_COMM_WORLD. An error handler has no state, so each callback gets a function of its
 * own that changes the handle back. */
#include "reserve/reserve.h"

enum { MAX_CALLBACKS = 256 };

static struct callback {
    void *function;
    enum convention convention;
} callbacks[MAX_CALLBACKS];

static __thread struct {
    int keyval;
    void *copy, *delete;
} last_made;

static NOINLINE word call_back(SEVEN_WORDS, const struct callback *callback) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Fint fortran_world;
    if (callback->convention == C_HANDLE && (MPI_Comm)a == substitute_world)
        a = (word)world;
    if (callback->convention == C_POINTER && a != 0 && *(MPI_Comm *)a == substitute_world)
        a = (word)&world;
    if (callback->convention == FORTRAN_POINTER &&
        *(MPI_Fint *)a == fortran_handle(substitute_world)) {
        fortran_world = fortran_handle(world);
        a = (word)&fortran_world;
    }
    return ((any_call *)callback->function)(a, b, c, d, e, f, g);
}

/* clang-format off */
#define EACH_OF_16(DO, high) \
    DO(high##0) DO(high##1) DO(high##2) DO(high##3) DO(high##4) DO(high##5) DO(high##6) DO(high##7) \
    DO(high##8) DO(high##9) DO(high##a) DO(high##b) DO(high##c) DO(high##d) DO(high##e) DO(high##f)
#define EACH_CALLBACK(DO) \
    EACH_OF_16(DO, 0x0) EACH_OF_16(DO, 0x1) EACH_OF_16(DO, 0x2) EACH_OF_16(DO, 0x3) \
    EACH_OF_16(DO, 0x4) EACH_OF_16(DO, 0x5) EACH_OF_16(DO, 0x6) EACH_OF_16(DO, 0x7) \
    EACH_OF_16(DO, 0x8) EACH_OF_16(DO, 0x9) EACH_OF_16(DO, 0xa) EACH_OF_16(DO, 0xb) \
    EACH_OF_16(DO, 0xc) EACH_OF_16(DO, 0xd) EACH_OF_16(DO, 0xe) EACH_OF_16(DO, 0xf)
#define DEFINE_WRAPPER(number) \
    static word wrapper_##number(SEVEN_WORDS) { \
        return call_back(a, b, c, d, e, f, g, &callbacks[number]); \
    }
#define LIST_WRAPPER(number) wrapper_##number,
EACH_CALLBACK(DEFINE_WRAPPER)
static any_call *const wrappers[MAX_CALLBACKS] = {EACH_CALLBACK(LIST_WRAPPER)};
/* clang-format on */

void *wrap_callback(void *function, enum convention convention) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (function == NULL)
        return NULL;
    pthread_mutex_lock(&lock);
    int i = 0;
    while (i < MAX_CALLBACKS && callbacks[i].function != NULL && callbacks[i].function != function)
        i++;
    if (i < MAX_CALLBACKS && callbacks[i].function == NULL)
        callbacks[i] = (struct callback){function, convention};
    pthread_mutex_unlock(&lock);
    return i < MAX_CALLBACKS ? (void *)wrappers[i] : function;
}

void use_fortran_convention(int keyval) {
    for (int i = 0; keyval == last_made.keyval && i < MAX_CALLBACKS; i++)
        if ((void *)wrappers[i] == last_made.copy || (void *)wrappers[i] == last_made.delete)
            callbacks[i].convention = FORTRAN_POINTER;
}

static int create_keyval(void *copy, void *delete, int *keyval, void *state) {
    last_made.copy = wrap_callback(copy, C_HANDLE);
    last_made.delete = wrap_callback(delete, C_HANDLE);
    int result = SUBSTITUTE(Comm_create_keyval)(last_made.copy, last_made.delete, keyval, state);
    if (result == MPI_SUCCESS)
        last_made.keyval = *keyval;
    return result;
}

static int create_errhandler(void *function, MPI_Errhandler *handler) {
    return SUBSTITUTE(Comm_create_errhandler)(wrap_callback(function, C_POINTER), handler);
}

void override_callback_functions(void) {
    OVERRIDE(Comm_create_keyval, create_keyval);
    OVERRIDE(Keyval_create, create_keyval);
    OVERRIDE(Comm_create_errhandler, create_errhandler);
}
