/* A user's firmware, which shares no code with the monitor. It runs an exported model on inputs in flash, and prints
   through semihosting what each run cost and gave. "run.h" declares the model's tensors and pools. */

#include <stdint.h>

#include "run.h"

enum { SYS_WRITE0 = 4, SYS_EXIT = 0x18, APPLICATION_EXIT = 0x20026, PAINT = 0x5ca1ab1e };

extern uint32_t stack_bottom[], stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];
extern char library_start[], library_end[];

#ifdef __riscv
static void semihost(uintptr_t operation, const void *parameter) {
    register uintptr_t a0 __asm__("a0") = operation;
    register const void *a1 __asm__("a1") = parameter;
    __asm__ volatile(".balign 16\n.option push\n.option norvc\nslli x0, x0, 31\nebreak\nsrai x0, x0, 7\n.option pop"
                     : "+r"(a0) : "r"(a1) : "memory");
}
#define READ_COUNTER(ticks) __asm__ volatile("csrr %0, minstret" : "=r"(ticks) : : "memory")
#define READ_STACK_POINTER(pointer) __asm__ volatile("mv %0, sp" : "=r"(pointer))
#else
static void semihost(uintptr_t operation, const void *parameter) {
    register uintptr_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = parameter;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}
#define REGISTER(address) (*(volatile uint32_t *)(address))
#if __ARM_ARCH == 6 /* an nRF51's timer must be asked to capture its count */
#define READ_COUNTER(ticks) REGISTER(0x40008040) = 1, ticks = REGISTER(COUNTER)
#else
#define READ_COUNTER(ticks) ticks = REGISTER(COUNTER)
#endif
#define READ_STACK_POINTER(pointer) __asm__ volatile("mov %0, sp" : "=r"(pointer))
#endif

static void print(const char *label, const void *start, uint32_t count) {
    semihost(SYS_WRITE0, label);
    for (const uint8_t *byte = start; count--; byte++)
        semihost(SYS_WRITE0, (char[]){"0123456789abcdef"[*byte >> 4], "0123456789abcdef"[*byte & 15], 0});
    semihost(SYS_WRITE0, "\n");
}

static void print_word(const char *label, uint32_t word) { print(label, &word, sizeof word); }

/* As a camera would fill an input that lies in a pool. */
static inline const void *put(volatile void *goal, const uint8_t *source, uint32_t count) {
    for (uint32_t n = 0; n < count; n++) ((volatile uint8_t *)goal)[n] = source[n];
    return (const void *)goal;
}

static void measure(int run) {
    const model_inputs inputs = INPUTS(run);
    const model_outputs outputs = OUTPUTS;
    volatile uint32_t *top, *word;
    uint32_t start, end;
    READ_STACK_POINTER(top);
    for (word = stack_bottom; word < top; word++) *word = PAINT;
    READ_COUNTER(start);
    int32_t status = model_run(&inputs, &outputs, &pools);
    READ_COUNTER(end);
    for (word = stack_bottom; word < top && *word == PAINT; word++) {}
    print_word("status ", (uint32_t)status);
    print_word("ticks ", end - start);
    print_word("stack ", (uint32_t)((uintptr_t)top - (uintptr_t)word));
    PRINT_OUTPUTS
}

__attribute__((used)) void faulted(void) {
    semihost(SYS_WRITE0, "fault\n");
    semihost(SYS_EXIT, 0);
}

__attribute__((used, noinline)) void begin(void) {
    const uint32_t *image = data_image;
    for (volatile uint32_t *word = data_start; word < data_end; word++) *word = *image++;
    for (volatile uint32_t *word = bss_start; word < bss_end; word++) *word = 0;
    POISON_POOLS
    print_word("flash ", (uint32_t)((uintptr_t)library_end - (uintptr_t)library_start));
    print_word("statics ", (uint32_t)((uintptr_t)bss_end - (uintptr_t)data_start));
    print_word("status ", (uint32_t)model_reset(&pools));
    for (int run = 0; run < RUNS; run++) measure(run);
    semihost(SYS_EXIT, (const void *)APPLICATION_EXIT);
}

#ifdef __riscv
__attribute__((naked, section(".vectors"))) void start(void) {
    __asm__("la sp, stack_top\nla t0, 1f\ncsrw mtvec, t0\nj begin\n.balign 4\n1: j faulted");
}
#else
void start(void) {
#if __ARM_ARCH == 6
    REGISTER(0x40008508) = 3, REGISTER(0x40008510) = 0, REGISTER(0x40008000) = 1; /* 32 bits, 16 MHz, start */
#endif
#ifdef __ARM_FP
    REGISTER(0xe000ed88) |= 0xf << 20; /* the FPU and Helium */
#endif
#ifdef TRAP_UNALIGNED
    REGISTER(0xe000ed14) |= 1 << 3; /* as if all memory were device memory */
#endif
#ifdef __ARM_FEATURE_MVE
    REGISTER(0xe000ed14) |= 1 << 19; /* low-overhead loops */
#endif
    __asm__ volatile("dsb\nisb" ::: "memory");
    begin();
}

__attribute__((section(".vectors"), used)) static void *const vectors[16] = {stack_top, start, [2 ... 15] = faulted};
#endif
