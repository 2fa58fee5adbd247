/* A model as constant tables: the kernels to call, in order, and where each argument lies. */
#ifndef TW_PROGRAM_H
#define TW_PROGRAM_H

#include <stddef.h>
#include <stdint.h>

#include "status.h"
#include "threads.h"

/* Whether there is a clock, and a quick memcpy. WebAssembly has both with no C library. */
#if __STDC_HOSTED__ || defined __wasm__
#define TW_HAS_SYSTEM 1
#else
#define TW_HAS_SYSTEM 0
#endif

typedef int32_t tw_kernel(void *const *args, tw_threads *threads);

/* The arrays of pointers that places refer to. The last holds the pools that the library owns. */
enum { TW_INPUTS, TW_OUTPUTS, TW_POOLS, TW_OWNED, TW_GROUPS };

typedef struct {
    uint32_t group : 2, index : 30;
    size_t offset;
} tw_place;

/* A step takes the next places of its program: a guard if it has one, then `count` arguments. With no kernel, it
   takes a destination and a source, and copies `count` bytes. */
typedef struct {
    tw_kernel *kernel;
    size_t guarded : 1, count : 8 * sizeof(size_t) - 1;
} tw_step;

typedef struct {
    const tw_place *needs; /* the caller's pointers that are used, each with its alignment as the offset */
    const tw_step *steps;
    const tw_place *places;
    uint32_t need_count, step_count;
} tw_program;

/* One call of a program. `args` has room for the longest list of arguments. */
typedef struct {
    const void *groups[TW_GROUPS];
    void **args;
    double *seconds; /* if not NULL, receives the time of each step */
    double (*clock)(void);
    tw_threads *threads; /* NULL runs every loop on the calling thread */
} tw_call;

int32_t tw_interpret(const tw_program *program, const tw_call *call);

#endif
