/* The emulator's standard input and output, as a line that is far faster than its UART, and idle while it waits. */
#ifndef TW_SEMIHOSTING_H
#define TW_SEMIHOSTING_H

#include <stddef.h>
#include <stdint.h>

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x18, APPLICATION_EXIT = 0x20026 };

static inline uintptr_t semihosting_call(uintptr_t operation, const void *parameter) {
#ifdef __riscv
    register uintptr_t result __asm__("a0") = operation;
    register const void *block __asm__("a1") = parameter;
    __asm__ volatile(".balign 16\n.option push\n.option norvc\nslli x0, x0, 31\nebreak\nsrai x0, x0, 7\n.option pop"
                     : "+r"(result) : "r"(block) : "memory");
#else
    register uintptr_t result __asm__("r0") = operation;
    register const void *block __asm__("r1") = parameter;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
#endif
    return result;
}

static inline void semihosting_exit(void) { semihosting_call(SYS_EXIT, (const void *)APPLICATION_EXIT); }

/* Returns how many bytes moved. When the other end has gone, the emulator ends. */
static inline size_t semihosting_move(int writing, const uint8_t *bytes, size_t count) {
    static uintptr_t handles[2];
    if (!handles[writing]) handles[writing] = semihosting_call(SYS_OPEN, (uintptr_t[]){(uintptr_t)":tt", 4 * writing, 3});
    uintptr_t block[] = {handles[writing], (uintptr_t)bytes, count};
    uintptr_t left = semihosting_call(writing ? SYS_WRITE : SYS_READ, block);
    if (left >= count) semihosting_exit();
    return count - left;
}

static inline uint8_t semihosting_read(void) {
    static uint8_t buffer[4096];
    static size_t next, filled;
    if (next == filled) {
        filled = semihosting_move(0, buffer, sizeof buffer);
        next = 0;
    }
    return buffer[next++];
}

static inline void semihosting_write(const uint8_t *bytes, size_t count) {
    for (size_t done = 0; done < count;) done += semihosting_move(1, bytes + done, count - done);
}

#endif
