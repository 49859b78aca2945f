#include <limits.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/map.h"
#include "stack/chain.h"

struct block {
    struct block *next;
    MPI_Count values[];
};

/* MPI may read the arrays of a nonblocking call until its request is gone, which is certain once
 * the same handle comes out of another call. */
static struct map arrays_by_request;
static pthread_mutex_t keeping = PTHREAD_MUTEX_INITIALIZER;
static bool large_buffer_attached;

static void free_blocks(struct block *block) {
    for (struct block *next; block != NULL; block = next) {
        next = block->next;
        free(block);
    }
}

static const word *argument_named(const struct conversion *conversion, const char *name) {
    for (int i = 0; i < conversion->from->argument_count; i++)
        if (strcmp(conversion->from->arguments[i].name, name) == 0)
            return &conversion->original[i];
    return NULL;
}

/* 0 for an array that this rank's call does not read; -1 if the call is wrong. */
static MPI_Count length_of(const struct conversion *conversion, enum width_change change) {
    if (change == WIDTH_BY_FIRST || change == WIDTH_BY_NDIMS)
        return conversion->original[change == WIDTH_BY_FIRST ? 0 : 2];
    MPI_Comm comm = (MPI_Comm)*argument_named(conversion, "comm");
    int inter = 0, rank = 0, size = -1, indegree, outdegree;
    if (!abi_is_comm(comm))
        return -1;
    if (change == WIDTH_BY_INDEGREE || change == WIDTH_BY_OUTDEGREE) {
        count_neighbors(comm, &indegree, &outdegree);
        return change == WIDTH_BY_INDEGREE ? indegree : outdegree;
    }
    REAL(Comm_test_inter)(comm, &inter);
    REAL(Comm_rank)(comm, &rank);
    if (change == WIDTH_BY_SIZE_UNLESS_IN_PLACE && (void *)conversion->original[0] == MPI_IN_PLACE)
        return 0;
    if (change == WIDTH_BY_SIZE_AT_ROOT &&
        (int)*argument_named(conversion, "root") != (inter ? MPI_ROOT : rank))
        return 0;
    (inter && change != WIDTH_BY_LOCAL_SIZE ? REAL(Comm_remote_size) : REAL(Comm_size))(comm,
                                                                                        &size);
    return size;
}

static bool fits(MPI_Count value) {
    return value >= INT_MIN && value <= INT_MAX;
}

static bool convert_array(struct conversion *conversion, int index, MPI_Count length) {
    const void *from = (const void *)conversion->original[index];
    if (length == 0 || from == NULL)
        return true;
    struct block *block =
        length > 0 && fits(length) ? malloc(sizeof *block + length * sizeof(MPI_Count)) : NULL;
    if (block == NULL)
        return false;
    block->next = conversion->arrays;
    conversion->arrays = block;
    conversion->arguments[index] = (word)block->values;
    for (MPI_Count i = 0; i < length; i++) {
        if (!conversion->narrows)
            block->values[i] = ((const int *)from)[i];
        else if (fits(((const MPI_Count *)from)[i]))
            memcpy((int *)block->values + i, &(int){(int)((const MPI_Count *)from)[i]},
                   sizeof(int));
        else
            return false;
    }
    return true;
}

static bool convert_argument(struct conversion *conversion, int index) {
    enum width_change change = conversion->from->arguments[index].width_change;
    word value = conversion->arguments[index] = conversion->original[index];
    if (change == WIDTH_SAME || change == WIDTH_VALUE)
        return change == WIDTH_SAME || fits(value);
    if (change != WIDTH_OUT && change != WIDTH_IN_OUT)
        return convert_array(conversion, index, length_of(conversion, change));
    if (value == 0)
        return false;
    MPI_Count initial = change == WIDTH_OUT   ? 0
                        : conversion->narrows ? *(MPI_Count *)value
                                              : *(int *)value;
    if (conversion->narrows)
        conversion->outputs[index].narrow = (int)initial;
    else
        conversion->outputs[index].wide = initial;
    conversion->arguments[index] = (word)&conversion->outputs[index];
    return fits(initial);
}

/* A plain function answers MPI_UNDEFINED for what does not fit, where the large-count form would
 * give the value. So ask the library first, wherever that has no side effect. */
static bool answer_fits(const struct conversion *conversion) {
    const word *arguments = conversion->original;
    MPI_Count answer = 0;
    switch (conversion->from - functions) {
    case FN_Type_size_c:
    case FN_Get_count_c:
    case FN_Get_elements_c: {
        bool of_type = conversion->from - functions == FN_Type_size_c;
        if (of_type && abi_is_datatype((MPI_Datatype)arguments[0]))
            REAL(Type_size_x)((MPI_Datatype)arguments[0], &answer);
        else if (!of_type && arguments[0] != 0 && (MPI_Status *)arguments[0] != MPI_STATUS_IGNORE)
            answer = (MPI_Count)abi_status_bytes((const MPI_Status *)arguments[0]);
        break;
    }
    case FN_Pack_size_c:
        if (abi_is_datatype((MPI_Datatype)arguments[1]) && abi_is_comm((MPI_Comm)arguments[2]))
            REAL(Pack_size_c)(arguments[0], (MPI_Datatype)arguments[1], (MPI_Comm)arguments[2],
                              &answer);
        break;
    case FN_Buffer_detach_c:
    case FN_Comm_detach_buffer_c:
    case FN_Session_detach_buffer_c:
        /* No query gives the size, so go by what has been attached. */
        return !LOAD(large_buffer_attached);
    case FN_Buffer_attach_c:
    case FN_Comm_attach_buffer_c:
    case FN_Session_attach_buffer_c:
        if (!fits(*argument_named(conversion, "size")))
            STORE(large_buffer_attached, true);
    }
    return fits(answer);
}

bool convert_arguments(struct conversion *conversion, unsigned function, const word *arguments) {
    conversion->from = &functions[function];
    conversion->original = arguments;
    conversion->narrows = functions[function].plain != function;
    conversion->arrays = NULL;
    bool converted = answer_fits(conversion);
    for (int i = 0; converted && i < conversion->from->argument_count; i++)
        converted = convert_argument(conversion, i);
    if (!converted)
        free_blocks(conversion->arrays);
    return converted;
}

void finish_conversion(struct conversion *conversion, int result) {
    for (int i = 0; result == MPI_SUCCESS && i < conversion->from->argument_count; i++) {
        enum width_change change = conversion->from->arguments[i].width_change;
        if (change != WIDTH_OUT && change != WIDTH_IN_OUT)
            continue;
        MPI_Count wide = conversion->outputs[i].wide;
        if (conversion->narrows)
            *(MPI_Count *)conversion->original[i] = conversion->outputs[i].narrow;
        else
            *(int *)conversion->original[i] = fits(wide) ? (int)wide : MPI_UNDEFINED;
    }
    struct block *unused = conversion->arrays;
    const word *request = unused != NULL ? argument_named(conversion, "request") : NULL;
    if (request != NULL && result == MPI_SUCCESS) {
        uint64_t handle = (uint64_t)*(const MPI_Request *)*request;
        pthread_mutex_lock(&keeping);
        unused = map_take(&arrays_by_request, handle);
        map_put(&arrays_by_request, handle, conversion->arrays);
        pthread_mutex_unlock(&keeping);
    }
    free_blocks(unused);
}
