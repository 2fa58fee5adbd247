/* The runner: the monitor as a Linux program that talks on its standard input and output, and ends when they do.
   Its arguments are the words of CPU features that the kernels need. A tick is ten nanoseconds. */

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include "host.h"
#include "port.h"

/* Kernels are linked for this address. It lies above the heap, and low enough for code that is not relocatable. */
#define ARENA ((uint8_t *)0x50000000)
#define TICKS_PER_SECOND 100000000

enum { MOST_ARENA_BYTES = 0x2f000000, LEAST_ARENA_BYTES = 1 << 24, TICKS_TO_WAKE = 20000 };

uint8_t tw_port_read(void) {
    static uint8_t buffer[1 << 16];
    static ssize_t next, filled;
    while (next >= filled) {
        next = 0;
        filled = read(STDIN_FILENO, buffer, sizeof buffer);
        if (filled == 0 || (filled < 0 && errno != EINTR)) _exit(0);
    }
    return buffer[next++];
}

void tw_port_write(const uint8_t *bytes, size_t count) {
    while (count) {
        ssize_t written = write(STDOUT_FILENO, bytes, count);
        if (written < 0 && errno != EINTR) _exit(0);
        if (written > 0) bytes += written, count -= (size_t)written;
    }
}

uint32_t tw_port_counter(void) { return (uint32_t)(uint64_t)(tw_seconds() * TICKS_PER_SECOND); }

void tw_port_alarm(uint32_t ticks) {
    struct timeval after = {ticks / TICKS_PER_SECOND, ticks % TICKS_PER_SECOND / (TICKS_PER_SECOND / 1000000)};
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = after}, NULL);
}

void tw_port_sync(void *start, size_t count) { __builtin___clear_cache(start, (char *)start + count); }

void tw_port_reset(void) { _exit(0); }

static int32_t spin(void *closure, int32_t begin, int32_t end, int32_t thread) {
    (void)closure, (void)begin, (void)end, (void)thread;
    for (uint32_t start = tw_port_counter(); tw_port_counter() - start < TICKS_TO_WAKE;) {}
    return 0;
}

/* The threads fall asleep between requests. Inside a model they would be awake, so they are woken for each kernel. */
tw_threads *tw_monitor_threads(uint32_t count) {
    static tw_threads *threads;
    static uint32_t size;
    if (count < 1 || count > 1024) return NULL;
    if (threads && count != size) tw_threads_destroy(threads);
    if (!threads || count != size) threads = tw_threads_create((int32_t)(size = count));
    if (threads && count > 1) threads->parallel(threads, spin, NULL, (int32_t)count);
    return threads;
}

static void stop_kernel(int signal) { tw_monitor_abort(signal == SIGALRM ? TW_HUNG : TW_FAULTED, (uint32_t)signal); }

static void catch_faults(void) {
    static char stack[1 << 16]; /* the kernel's own may be what went wrong */
    static const int signals[] = {SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, SIGALRM};
    struct sigaction action = {.sa_handler = stop_kernel, .sa_flags = SA_ONSTACK};
    sigfillset(&action.sa_mask);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    for (size_t n = 0; n < sizeof signals / sizeof *signals; n++) sigaction(signals[n], &action, NULL);
}

static int cpu_suffices(int count, char **words) {
    tw_version version = {.name = ""};
    for (int n = 0; n < count && n < TW_CPU_WORDS; n++) version.cpu_needs[n] = (uint32_t)strtoul(words[n], NULL, 10);
    return tw_host_version(&(tw_host){.versions = &version, .version_count = 1}) != NULL;
}

int main(int argc, char **argv) {
    if (!cpu_suffices(argc - 1, argv + 1)) {
        fputs("its CPU lacks instructions that the target has; give a --target that describes it\n", stderr);
        return 1;
    }
    catch_faults();
    for (size_t bytes = MOST_ARENA_BYTES; bytes >= LEAST_ARENA_BYTES; bytes /= 2) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void *arena = mmap(ARENA, bytes, PROT_READ | PROT_WRITE | PROT_EXEC, flags, -1, 0);
        if (arena == ARENA) tw_monitor(ARENA, bytes);
        if (arena != MAP_FAILED) munmap(arena, bytes);
    }
    perror("the runner got no memory that it may both write and execute");
    return 1;
}
