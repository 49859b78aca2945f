/* Computes until the file argv[1] exists. Then it does all that a sampler's signals could disturb,
 * while it uses the CPU, and prints what it noticed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t handled[NSIG];
static int failed;

static double cpu_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void repeat(void (*step)(void)) {
    for (double end = cpu_s() + 0.06; cpu_s() < end;)
        step();
}

static void compute(void) {
    for (volatile int i = 0; i < 10000; i++) {
    }
}

static void wait_briefly(void) {
    failed += nanosleep(&(struct timespec){0, 1000}, NULL) != 0;
    failed += ppoll(NULL, 0, &(struct timespec){0, 1000}, NULL) != 0;
    compute();
}

static void load_and_allocate(void) {
    void *library = dlopen("libresolv.so.2", RTLD_NOW);
    failed += library == NULL || dlclose(library) != 0;
    void *volatile memory = malloc(100000);
    free(memory);
}

static void count(int number) {
    handled[number]++;
}

static void *compute_until_cancelled(void *unused) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    for (;;)
        compute();
    return unused;
}

static void use_signals(void) {
    static char stack[1 << 16];
    sigset_t all, before;
    sigaltstack(&(stack_t){stack, 0, sizeof stack}, NULL);
    for (int number = 1; number < NSIG; number++)
        signal(number, count);
    setitimer(ITIMER_PROF, &(struct itimerval){{0, 0}, {0, 1000}}, NULL);
    while (handled[SIGPROF] == 0)
        compute();
    repeat(compute);
    for (int number = 1; number < NSIG; number++) {
        if (handled[number] != 0)
            printf("handled %d of %d\n", handled[number], number);
        signal(number, SIG_DFL);
    }
    repeat(compute);
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    repeat(compute);
    printf("pending %d\n", sigtimedwait(&all, NULL, &(struct timespec){0}));
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int main(int argc, char **argv) {
    if (argc == 1) {
        repeat(compute);
        return 7;
    }
    MPI_Init(&argc, &argv);
    while (access(argv[1], F_OK) != 0)
        compute();
    MPI_Finalize();
    use_signals();
    repeat(wait_briefly);
    repeat(load_and_allocate);
    printf("failed %d\n", failed);

    int status;
    if (fork() == 0) {
        repeat(compute);
        execl(argv[0], argv[0], NULL);
    }
    wait(&status);
    printf("child %d\n", WEXITSTATUS(status));

    pthread_t thread;
    void *result;
    pthread_create(&thread, NULL, compute_until_cancelled, NULL);
    repeat(compute);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    repeat(compute);
    printf("cancelled %d\n", result == PTHREAD_CANCELED);
    fflush(stdout);
    execl(argv[0], argv[0], NULL);
}
