/* In a job script, replaces each launcher by `mpiscope run` around the same launch line. That needs
 * neither PATH, which a script's modules change, nor any knowledge of the script's language. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

/* `launchers` is a list like /mpiexec/srun/. A name counts up to its first dot. */
static int is_listed(const char *program, const char *launchers) {
    const char *name = basename(program);
    char wanted[64];
    int length = snprintf(wanted, sizeof wanted, "/%.*s/", (int)strcspn(name, "."), name);
    return length < (int)sizeof wanted && strstr(launchers, wanted) != NULL;
}

/* glibc gives a constructor the arguments of main. */
__attribute__((constructor)) static void become_step(int count, char **words) {
    const char *python = getenv("MPISCOPE_STEP_PYTHON");
    const char *launchers = getenv("MPISCOPE_STEP_LAUNCHERS");
    /* A launch that is watched already stays as it is. */
    if (python == NULL || launchers == NULL || getenv("MPISCOPE_RELAY") != NULL)
        return;
    if (count < 2 || !is_listed(words[0], launchers))
        return;
    const char *first[] = {python, "-P", "-m", "mpiscope.run.script",
                           (const char *)getauxval(AT_EXECFN)};
    char **line = calloc(1, sizeof first + count * sizeof *line);
    if (line != NULL) {
        memcpy(line, first, sizeof first);
        memcpy(line + sizeof first / sizeof *first, words + 1, (count - 1) * sizeof *line);
        execv(python, line);
    }
    fprintf(stderr, "mpiscope: this launch runs unwatched: %s: %s.\n", python, strerror(errno));
    free(line);
}
