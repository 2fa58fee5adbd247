/* What a library keeps between calls on a machine with an operating system. */
#ifndef TW_HOST_H
#define TW_HOST_H

#include "program.h"

#define TW_CPU_WORDS 8
#define TW_REMEMBERED_POOLS 16

/* A pool that may hold a huge page. A list of them ends with one of no bytes. */
typedef struct {
    uint32_t group, index, constant;
    size_t bytes;
} tw_large_pool;

typedef struct {
    uint32_t cpu_needs[TW_CPU_WORDS]; /* bits that must be set in the words that host.c reads from the CPU */
    int32_t max_threads;
    int32_t owns_workspace;
    const tw_large_pool *large_pools;
    _Atomic int32_t thread_count, cpu_checked, calls, constants_moved;
    _Atomic uint32_t pools_seen;
    void *_Atomic recent_pools[TW_REMEMBERED_POOLS]; /* those for which huge pages have been asked */
    tw_threads *_Atomic threads;
} tw_host;

/* Checks the CPU, then runs the program on the library's threads. */
int32_t tw_host_interpret(tw_host *host, const tw_program *program, tw_call *call);

int32_t tw_host_limit(tw_host *host, int32_t thread_count);

/* Ends the library's threads; the next call starts them again. No call may be running. */
void tw_host_stop(tw_host *host);

/* The same, but it leaves them alone if a call is running, as one may be when the process exits. */
void tw_host_unload(tw_host *host);

#endif
