/* Start-up for any Cortex-M, with the parts of a port that the core itself provides. */

#include "memory.h"

#define WEAK __attribute__((weak))
#define SYST_CSR TW_REGISTER(0xe000e010)
#define SYST_RVR TW_REGISTER(0xe000e014)
#define SYST_CVR TW_REGISTER(0xe000e018)
#define AIRCR TW_REGISTER(0xe000ed0c)
#define CCR TW_REGISTER(0xe000ed14)
#define CFSR TW_REGISTER(0xe000ed28)
#define CPACR TW_REGISTER(0xe000ed88)
#define DEMCR TW_REGISTER(0xe000edfc)
#define DWT_CTRL TW_REGISTER(0xe0001000)
#define DWT_CYCCNT TW_REGISTER(0xe0001004)
#define DWT_LAR TW_REGISTER(0xe0001fb0)

enum { NMI = 2, SYSTICK_BITS = 24 };

static volatile uint32_t wraps_left;

static void barrier(void) { __asm__ volatile("dsb\nisb" ::: "memory"); }

WEAK uint32_t tw_port_counter(void) { return DWT_CYCCNT; }

WEAK void tw_port_alarm(uint32_t ticks) {
    SYST_CSR = 0;
    wraps_left = (ticks >> SYSTICK_BITS) + 1;
    SYST_RVR = (1u << SYSTICK_BITS) - 1;
    SYST_CVR = 0;
    if (ticks) SYST_CSR = 7; /* count the core's clock, and interrupt */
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
    if (!--wraps_left) tw_monitor_abort(TW_HUNG, 0);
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
