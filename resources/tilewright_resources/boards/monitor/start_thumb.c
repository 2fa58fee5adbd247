/* Start-up for any Cortex-M, with the parts of a port that the core itself provides. */

#include "memory.h"

#define WEAK __attribute__((weak))
#define SYST_CSR TW_REGISTER(0xe000e010)
#define SYST_RVR TW_REGISTER(0xe000e014)
#define SYST_CVR TW_REGISTER(0xe000e018)
#define VTOR TW_REGISTER(0xe000ed08)
#define AIRCR TW_REGISTER(0xe000ed0c)
#define CCR TW_REGISTER(0xe000ed14)
#define CFSR TW_REGISTER(0xe000ed28)
#define CPACR TW_REGISTER(0xe000ed88)
#define MPU_TYPE TW_REGISTER(0xe000ed90)
#define MPU_CTRL TW_REGISTER(0xe000ed94)
#define MPU_RNR TW_REGISTER(0xe000ed98)
#define MPU_RBAR TW_REGISTER(0xe000ed9c)
#define MPU_RASR_OR_RLAR TW_REGISTER(0xe000eda0)
#define MPU_MAIR0 TW_REGISTER(0xe000edc0)
#define DEMCR TW_REGISTER(0xe000edfc)
#define DWT_CTRL TW_REGISTER(0xe0001000)
#define DWT_CYCCNT TW_REGISTER(0xe0001004)
#define DWT_LAR TW_REGISTER(0xe0001fb0)

enum { NMI = 2, SYSTICK_BITS = 24, SYSTICK_MASK = (1 << SYSTICK_BITS) - 1, HAS_DWT = __ARM_ARCH_ISA_THUMB >= 2 };

static void *const vectors[16];
static volatile uint32_t wraps, wraps_left;

static void barrier(void) { __asm__ volatile("dsb\nisb" ::: "memory"); }

/* An M0, an M0+ and an M23 have no cycle counter, so their SysTick never stops. */
WEAK uint32_t tw_port_counter(void) {
    if (HAS_DWT) return DWT_CYCCNT;
    uint32_t high, low;
    do {
        high = wraps;
        low = -SYST_CVR & SYSTICK_MASK;
    } while (high != wraps);
    return high << SYSTICK_BITS | low;
}

WEAK void tw_port_alarm(uint32_t ticks) {
    SYST_CSR = 0;
    wraps_left = ticks ? (ticks >> SYSTICK_BITS) + 1 : 0;
    SYST_RVR = SYSTICK_MASK;
    SYST_CVR = 0;
    if (ticks || !HAS_DWT) SYST_CSR = 7; /* count the core's clock, and interrupt */
}

/* From 0xa0000000 up, where many chips have their SDRAM, the default map has device memory: no code runs from it, and
   an unaligned access faults. The MPU's first region makes such an arena normal memory, with no caching. */
WEAK uintptr_t tw_port_map(uintptr_t start, size_t count) {
    if (start < 0xa0000000 || !(MPU_TYPE & 0xff00) || MPU_CTRL & 1) return start;
    const uintptr_t last = start + count - 1;
    MPU_RNR = 0;
#if __ARM_ARCH >= 8
    MPU_MAIR0 = 0x44;
    MPU_RBAR = start & ~31u;
    MPU_RASR_OR_RLAR = (last & ~31u) | 1;
#else
    unsigned bits = 8; /* a region's size is a power of two, of which its address is a multiple */
    while (start >> bits != last >> bits) bits++;
    MPU_RBAR = start >> bits << bits;
    MPU_RASR_OR_RLAR = 3 << 24 | 1 << 19 | (bits - 1) << 1 | 1; /* full access, TEX = 1, the size, on */
#endif
    MPU_CTRL = 5; /* on, with the default map behind it */
    barrier();
    return start;
}

WEAK void tw_port_sync(void *start, size_t count) {
    (void)start, (void)count;
    barrier();
}

WEAK void tw_port_reset(void) {
    barrier();
    AIRCR = 0x05fa0004;
    for (;;) {}
}

static void systick(void) {
    wraps++;
    if (wraps_left && !--wraps_left) tw_monitor_abort(TW_HUNG, 0);
}

/* A watchdog's NMI counts as the alarm. */
__attribute__((used)) void tw_report_exception(uint32_t number) {
#if __ARM_ARCH_ISA_THUMB >= 2
    tw_monitor_abort(number == NMI ? TW_HUNG : TW_FAULTED, CFSR);
#else
    tw_monitor_abort(number == NMI ? TW_HUNG : TW_FAULTED, 0);
#endif
}

/* The stack pointer may be what went wrong. */
__attribute__((naked)) static void exception(void) {
    __asm__("ldr r0, =tw_stack_top\nmov sp, r0\nmrs r0, ipsr\nbl tw_report_exception\n.ltorg");
}

void tw_start(void) {
    VTOR = (uintptr_t)vectors; /* a boot loader, or a port that remaps memory, has other things at address 0 */
#ifdef __ARM_ARCH_8_1M_MAIN__
    CCR |= 1 << 19; /* low-overhead loops */
#endif
#if __ARM_ARCH_ISA_THUMB >= 2
    CPACR |= 0xf << 20; /* kernels may use an FPU or Helium that the monitor was not compiled for */
    DEMCR |= 1 << 24;
    DWT_LAR = 0xc5acce55; /* a Cortex-M7 starts with its counter locked */
    DWT_CTRL |= 1;
#endif
    barrier();
    tw_boot();
}

__attribute__((section(".vectors"), used)) static void *const vectors[16] = {
    tw_stack_top, tw_start, [2 ... 14] = exception, systick};
