/* Starts the relay as a process that the program cannot notice. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "process/relay.h"

/* The number of close_range, which older headers lack, is the same on every processor. */
enum { CLOSE_RANGE = 436, INHERITED = 3, STACK_BYTES = 1 << 17, MOST_DESCRIPTORS = 1 << 16 };

struct launch {
    char *const *arguments, *const *environment;
    int inherited;
    char *stacks;
    bool started;
};

static int run_program(void *shared) {
    struct launch *launch = shared;
    launch->started = true;
    execve(launch->arguments[0], launch->arguments, launch->environment);
    launch->started = false;
    return 1;
}

/* A launcher would wait for any process that holds a rank's pipes and sockets. */
static void close_other_descriptors(int inherited) {
    dup2(inherited, INHERITED);
    fcntl(INHERITED, F_SETFD, 0);
    int nothing = open("/dev/null", O_RDWR);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    if (syscall(CLOSE_RANGE, INHERITED + 1, ~0U, 0) != 0)
        for (int file = INHERITED + 1; file < MOST_DESCRIPTORS; file++)
            close(file);
}

/* This process ends at once, which hands its child to init. It runs no program itself, because
 * exec would make it send SIGCHLD after all. */
static int run_intermediate(void *shared) {
    struct launch *launch = shared;
    setsid();
    /* A rank may be bound to one core, and would become a straggler if it had to share it. */
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
    close_other_descriptors(launch->inherited);
    clone(run_program, launch->stacks + STACK_BYTES, CLONE_VM | CLONE_VFORK | SIGCHLD, launch);
    return 0;
}

/* Not fork: that runs the program's fork handlers, and some networks' pinned memory cannot bear it.
 * A child without an exit signal is also hidden from the program's own wait(). */
bool start_daemon(char *const *arguments, char *const *environment, int inherited) {
    struct launch launch = {arguments, environment, inherited, malloc(2 * STACK_BYTES), false};
    if (launch.stacks == NULL)
        return false;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t child =
        clone(run_intermediate, launch.stacks + 2 * STACK_BYTES, CLONE_VM | CLONE_VFORK, &launch);
    if (child > 0)
        waitpid(child, NULL, __WCLONE);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    free(launch.stacks);
    return launch.started;
}
