/* Start-up for 32-bit RISC-V in machine mode, with the parts of a port that the core itself provides. */

#include "memory.h"

#define WEAK __attribute__((weak))

WEAK uint32_t tw_port_counter(void) {
    uint32_t cycles;
    __asm__ volatile("csrr %0, mcycle" : "=r"(cycles) : : "memory");
    return cycles;
}

/* The timer's address differs from chip to chip. Without an alarm, a kernel that hangs needs the reset button. */
WEAK void tw_port_alarm(uint32_t ticks) { (void)ticks; }

WEAK uintptr_t tw_port_map(uintptr_t start, size_t count) {
    (void)count;
    return start;
}

WEAK void tw_port_sync(void *start, size_t count) {
    (void)start, (void)count;
    __asm__ volatile(".4byte 0x100f" ::: "memory"); /* fence.i, which -march may not name */
}

/* Any interrupt counts as the alarm. */
__attribute__((used)) void tw_report_trap(int32_t cause) {
    tw_monitor_abort(cause < 0 ? TW_HUNG : TW_FAULTED, (uint32_t)cause);
}

__attribute__((used)) void tw_enter(void) { tw_boot(); }

__attribute__((naked, section(".vectors"))) void tw_start(void) {
    __asm__("la sp, tw_stack_top\n"
            "la t0, 1f\n"
            "csrw mtvec, t0\n"
#ifdef __riscv_flen
            "li t0, 0x2000\n"
            "csrs mstatus, t0\n"
#endif
            "j tw_enter\n"
            ".balign 64\n"
            "1: la sp, tw_stack_top\n"
            "csrr a0, mcause\n"
            "j tw_report_trap");
}
