/* A library's models on a GPU: constant tables, and what is kept on the device between calls. */
#ifndef TW_GPU_H
#define TW_GPU_H

#include <stdatomic.h>

#include "driver.h"

enum { TW_INPUTS, TW_OUTPUTS, TW_POOLS, TW_OWNED, TW_GROUPS };

/* Bytes that pass between the caller's pointer `index` of a group, and an offset in the device's memory. */
typedef struct {
    uint32_t group, index;
    uint64_t offset, bytes;
    size_t (*length)(const int32_t *sizes); /* if not NULL, how many of the bytes pass in a call */
    int32_t holds_sizes;                    /* the caller's sizes, which are always in the host's memory */
} tw_passage;

typedef struct {
    const tw_passage *arrivals, *departures;
    const tw_command *commands;
    const uint32_t *step_ends; /* for each of the manifest's steps, the number of commands up to its end */
    uint32_t arrival_count, departure_count, command_count, step_count;
    void *sequence;
    int (*takes)(const int32_t *sizes); /* NULL if the caller gives none */
} tw_gpu_program;

typedef struct {
    const tw_driver *(*driver)(void);
    const char *const *sources;
    void **modules;
    tw_gpu_program *programs;
    const tw_passage *constants; /* of the group TW_OWNED, whose pointers are `owned` */
    void *const *owned;
    uint32_t module_count, program_count, constant_count;
    uint64_t bytes;
    int32_t checks_indices;
    atomic_flag busy;
    _Atomic long process; /* the one that first used the driver, or 0 */
    _Atomic int32_t is_exiting;
    tw_gpu_facts facts;
    void *memory; /* not NULL once all is ready */
} tw_gpu;

typedef struct {
    const void *groups[TW_OWNED];
    int32_t on_device; /* the pointers are the device's, and the work is only queued, on `stream` */
    void *stream;
    double *seconds; /* if not NULL, receives the time of each step */
} tw_gpu_call;

/* Calls take turns. The first loads the driver and the kernels, and uploads the constants. */
int32_t tw_gpu_run(tw_gpu *gpu, uint32_t program, const tw_gpu_call *call);
int32_t tw_gpu_context(tw_gpu *gpu, void **context);
int32_t tw_gpu_wait(tw_gpu *gpu, void *stream);

/* Frees all that is on the device. The next call starts again. */
void tw_gpu_stop(tw_gpu *gpu);

/* The same as the library is unloaded, unless the process is ending. */
void tw_gpu_unload(tw_gpu *gpu);

const char *tw_gpu_error(tw_gpu *gpu);

#endif
