/* Runs one AArch64 kernel, with no C library. Reads a block that starts with its arguments' offsets, and writes it back. */
#include <stddef.h>
#include <stdint.h>

enum { READ = 63, WRITE = 64, EXIT = 93, MOST_ARGUMENTS = 32 };

int32_t kernel(void *const *args, void *threads);

static _Alignas(64) unsigned char block[16 << 20];

static long system_call(long number, long first, void *second, long third) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x2 __asm__("x2") = third;
    register void *x1 __asm__("x1") = second;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
}

void *memset(void *to, int value, size_t count) {
    while (count--) ((volatile char *)to)[count] = (char)value;
    return to;
}

void _start(void) {
    long size = 0, count;
    void *args[MOST_ARGUMENTS];
    while ((count = system_call(READ, 0, block + size, (long)sizeof block - size)) > 0) size += count;
    for (int n = 0; n < MOST_ARGUMENTS; n++) args[n] = block + ((uint32_t *)block)[n];
    int32_t status = kernel(args, NULL);
    for (long done = 0; done < size;) done += system_call(WRITE, 1, block + done, size - done);
    system_call(EXIT, status, NULL, 0);
}
