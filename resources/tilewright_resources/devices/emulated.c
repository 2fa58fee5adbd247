/* Runs one kernel under qemu-user, with no C library to build first. Its standard input is a file, which it changes in
   place: the words of a `header`, and then the kernel's arguments. It exits with 1 if the kernel reports an error. */

#include <stddef.h>

#include "threads.h"

/* Each kernel is renamed to this. */
int32_t tw_kernel_00000000000000000000(void *const *args, tw_threads *threads);

typedef struct {
    uint64_t threads, count, offsets[];
} header;

#ifdef __aarch64__
enum { SEEK = 62, EXIT = 93, MAP = 222 };

static long system_call(long number, long a, long b, long c, long d) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = 0, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
}
#define ENTRY
#elif defined(__arm__)
enum { EXIT = 1, SEEK = 19, MAP = 192 };

static long system_call(long number, long a, long b, long c, long d) {
    register long r7 __asm__("r7") = number, r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c;
    register long r3 __asm__("r3") = d, r4 __asm__("r4") = 0, r5 __asm__("r5") = 0;
    __asm__ volatile("svc 0" : "+r"(r0) : "r"(r7), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
    return r0;
}
#define ENTRY
#else
enum { SEEK = 8, MAP = 9, EXIT = 60 };

static long system_call(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = 0, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}
#define ENTRY __attribute__((force_align_arg_pointer))
#endif

enum { FROM_END = 2, READ_AND_WRITE = 3, SHARED = 1, NO_MEMORY = 2, LAST_ERROR = 4095 };

void *memset(void *to, int value, size_t count) {
    while (count--) ((volatile char *)to)[count] = (char)value;
    return to;
}

void *memcpy(void *to, const void *from, size_t count) {
    while (count--) ((volatile char *)to)[count] = ((const char *)from)[count];
    return to;
}

static header *given;

/* Each thread's share in turn, the last one first. */
static int32_t in_turns(tw_threads *self, tw_task task, void *closure, int32_t count) {
    int32_t status = 0;
    (void)self;
    double total = count; /* Armv7 would call the compiler's runtime to divide integers */
    for (int32_t threads = (int32_t)given->threads, thread = threads; thread--;) {
        int32_t begin = (int32_t)(total * thread / threads), end = (int32_t)(total * (thread + 1) / threads);
        if (begin < end) status |= task(closure, begin, end, thread);
    }
    return status;
}

ENTRY void _start(void) {
    long address = system_call(MAP, 0, system_call(SEEK, 0, 0, FROM_END, 0), READ_AND_WRITE, SHARED);
    if ((unsigned long)address >= -(unsigned long)LAST_ERROR) system_call(EXIT, NO_MEMORY, 0, 0, 0);
    given = (header *)address;
    void *args[given->count];
    for (uint64_t n = 0; n < given->count; n++) args[n] = (char *)given + given->offsets[n];
    system_call(EXIT, tw_kernel_00000000000000000000(args, &(tw_threads){in_turns}) != 0, 0, 0, 0);
}
