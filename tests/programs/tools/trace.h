/* Adds the line "RANK WHO WHAT" to the file that TRACE names. */
#include <stdio.h>
#include <stdlib.h>

static inline void trace(const char *who, const char *what) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    FILE *file = fopen(getenv("TRACE"), "a");
    fprintf(file, "%s %s %s\n", rank != NULL ? rank : getenv("PMI_RANK"), who, what);
    fclose(file);
}
