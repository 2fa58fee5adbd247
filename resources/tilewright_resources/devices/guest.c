/* Lets this process run an x86-64 kernel that was compiled for another system. Windows and the rest pass arguments in
   different registers, so each call between two such sides goes through here. */

#include "threads.h"

#ifdef _WIN32
#define OTHER __attribute__((sysv_abi))
#else
#define OTHER __attribute__((ms_abi))
#endif

typedef int32_t(OTHER *other_task)(void *closure, int32_t begin, int32_t end, int32_t thread);

typedef struct other_threads {
    int32_t(OTHER *parallel)(struct other_threads *self, other_task task, void *closure, int32_t count);
    tw_threads *own;
} other_threads;

typedef struct {
    other_task task;
    void *closure;
} other_loop;

/* Only code for Windows grows its stack page by page, as Windows needs. */
__attribute__((noinline)) static void grow_stack(void) {
#ifdef _WIN32
    volatile char room[64 << 10];
    __asm__ volatile("" : : "r"(room));
#endif
}

static int32_t run_task(void *closure, int32_t begin, int32_t end, int32_t thread) {
    other_loop *loop = closure;
    grow_stack();
    return loop->task(loop->closure, begin, end, thread);
}

static OTHER int32_t parallel(other_threads *self, other_task task, void *closure, int32_t count) {
    return self->own->parallel(self->own, run_task, &(other_loop){task, closure}, count);
}

/* A kernel whose arguments are a kernel of the other convention, and then that one's. */
int32_t tw_call_other(void *const *args, tw_threads *threads) {
    int32_t(OTHER * kernel)(void *const *, other_threads *) = args[0];
    grow_stack();
    return kernel(args + 1, &(other_threads){parallel, threads});
}
