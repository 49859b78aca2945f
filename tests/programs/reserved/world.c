/* Prints what a program can learn of MPI_COMM_WORLD. With an argument, rank 0 then aborts. */
#include <mpi.h>
#include <stdio.h>

static int rank;

#define SAY(format, ...) printf("%d: " format "\n", rank, __VA_ARGS__)

static int on_copy(MPI_Comm comm, int key, void *state, void *value, void *copy, int *copied) {
    SAY("copied from the world: %d", comm == MPI_COMM_WORLD);
    *(void **)copy = value;
    *copied = 1;
    return MPI_SUCCESS;
}

static int on_delete(MPI_Comm comm, int key, void *value, void *state) {
    int size = 0;
    MPI_Comm_size(comm == MPI_COMM_SELF ? MPI_COMM_WORLD : comm, &size);
    SAY("%s deleted from the world: %d, size %d", (char *)value, comm == MPI_COMM_WORLD, size);
    return MPI_SUCCESS;
}

static void on_error(MPI_Comm *comm, int *code, ...) {
    int class;
    MPI_Error_class(*code, &class);
    SAY("error %d on the world: %d", class, *comm == MPI_COMM_WORLD);
}

static void say_predefined(const char *name, MPI_Comm comm) {
    int keys[] = {MPI_TAG_UB, MPI_IO, MPI_WTIME_IS_GLOBAL, MPI_APPNUM}, *value, found;
    for (int i = 0; i < 4; i++) {
        MPI_Comm_get_attr(comm, keys[i], &value, &found);
        SAY("%s has attribute %d: %d", name, i, found ? *value : -99);
    }
}

int main(int argc, char **argv) {
    int size, sum, length, key, found, result;
    char name[MPI_MAX_OBJECT_NAME], *value;
    MPI_Comm copy, shared;
    MPI_Group group;
    MPI_Errhandler handler;
    MPI_Init(&argc, &argv);
    /* So that the launcher does not mix the lines of two ranks. */
    static char buffer[BUFSIZ];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    SAY("size %d, sum %d", size, sum);
    if (argc > 1 && rank == 0)
        MPI_Abort(MPI_COMM_WORLD, 7);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    SAY("size by PMPI %d", size);
    MPI_Comm_group(MPI_COMM_WORLD, &group);
    MPI_Group_size(group, &size);
    MPI_Group_free(&group);
    SAY("group %d", size);
    MPI_Comm_get_name(MPI_COMM_WORLD, name, &length);
    SAY("name %s", name);
#if defined(MPI_ABI_VERSION) && MPI_ABI_VERSION > 0
    int number = MPI_Comm_toint(MPI_COMM_WORLD);
    SAY("as a number %d, and back %d", number, MPI_Comm_fromint(number) == MPI_COMM_WORLD);
#else
    MPI_Fint fortran = MPI_Comm_c2f(MPI_COMM_WORLD);
    SAY("in Fortran %d, and back %d", fortran, MPI_Comm_f2c(fortran) == MPI_COMM_WORLD);
#endif

    MPI_Comm_create_keyval(on_copy, on_delete, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_WORLD, key, "first");
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    MPI_Comm_get_attr(copy, key, &value, &found);
    MPI_Comm_compare(MPI_COMM_WORLD, copy, &result);
    SAY("the copy has %s, and is congruent: %d", found ? value : "none", result == MPI_CONGRUENT);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &shared);
    MPI_Comm_size(shared, &size);
    SAY("on this node %d", size);
    say_predefined("the world", MPI_COMM_WORLD);
    say_predefined("the copy", copy);
    say_predefined("the node", shared);
    MPI_Comm_free(&copy);
    MPI_Comm_free(&shared);
    MPI_Comm_set_attr(MPI_COMM_WORLD, key, "second");
    MPI_Comm_set_attr(MPI_COMM_SELF, key, "own");

    MPI_Comm_create_errhandler(on_error, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    MPI_Errhandler_free(&handler);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Send(NULL, 0, MPI_INT, size, 0, MPI_COMM_WORLD);
    MPI_Comm_call_errhandler(MPI_COMM_WORLD, MPI_ERR_OTHER);
    copy = MPI_COMM_WORLD;
    SAY("freeing it fails: %d", MPI_Comm_free(&copy) != MPI_SUCCESS);
    MPI_Finalize();
    return 0;
}
