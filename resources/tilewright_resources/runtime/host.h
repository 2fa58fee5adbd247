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

/* A library's code for one kind of CPU. */
typedef struct {
    const char *name;
    uint32_t cpu_needs[TW_CPU_WORDS]; /* bits that must be set in the words that host.c reads from the CPU */
    int32_t uses_tiles;               /* whether a kernel has AMX's instructions */
    const tw_program *preparing;      /* makes the constants that the file does not hold */
    _Atomic uint64_t preparer;        /* 0, or 1 more than the id of the process that is making them, or all ones after */
} tw_version;

typedef struct {
    tw_version *versions; /* the best comes last */
    int32_t version_count;
    int32_t max_threads;
    int32_t owns_workspace;
    const tw_large_pool *large_pools;
    _Atomic int32_t thread_count; /* 0 until the caller sets it */
    tw_version *_Atomic chosen; /* NULL until the CPU has been asked */
    _Atomic uint64_t calls; /* a process's id << 32 | how many of its calls are running */
    _Atomic uint32_t pools_seen;
    void *_Atomic recent_pools[TW_REMEMBERED_POOLS]; /* those for which huge pages have been asked */
    tw_threads *_Atomic threads;
} tw_host;

/* Checks the CPU, makes the constants once, then runs its version's one of the programs on the library's threads. */
int32_t tw_host_interpret(tw_host *host, const tw_program *programs, tw_call *call);

/* The name of the version that calls run, or NULL if the CPU can run none. */
const char *tw_host_version(tw_host *host);

/* NULL stands for the best that the CPU can run. */
int32_t tw_host_choose(tw_host *host, const char *version);

int32_t tw_host_limit(tw_host *host, int32_t thread_count);

/* Ends the library's threads; the next call starts them again. A running call goes on without them. */
void tw_host_stop(tw_host *host);

/* Also frees their memory. It does neither if a call is running, as one may be when the process exits. */
void tw_host_unload(tw_host *host);

#endif
