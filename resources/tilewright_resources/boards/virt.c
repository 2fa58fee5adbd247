/* The port for QEMU's RISC-V machine "virt". */

#include "port.h"

#define UART(offset) (*(volatile uint8_t *)(0x10000000 + (offset)))
#define PLIC_PRIORITY TW_REGISTER(0x0c000000 + 4 * UART_IRQ)
#define PLIC_ENABLE TW_REGISTER(0x0c002000)
#define PLIC_CLAIM TW_REGISTER(0x0c200004)
#define MTIME (*(volatile uint64_t *)0x0200bff8)
#define MTIMECMP (*(volatile uint64_t *)0x02004000)
#define FINISHER TW_REGISTER(0x00100000)

enum { DATA = 0, INTERRUPTS = 1, LINE = 3, STATE = 5, RECEIVED = 0x01, SENT = 0x40, UART_IRQ = 10 };
enum { ANY_INTERRUPT = 1 << 3, TIMER_INTERRUPT = 1 << 7, UART_INTERRUPT = 1 << 11, INSTRUCTIONS_PER_MTIME = 100 };

void tw_port_init(void) {
    UART(LINE) = 3;
    UART(INTERRUPTS) = 1;
    PLIC_PRIORITY = 1;
    PLIC_ENABLE = 1 << UART_IRQ;
}

uint8_t tw_port_read(void) {
    while (!(UART(STATE) & RECEIVED)) {
        PLIC_CLAIM = PLIC_CLAIM;
        if (!(UART(STATE) & RECEIVED)) __asm__ volatile("wfi");
    }
    return UART(DATA);
}

void tw_port_write(const uint8_t *bytes, size_t count) {
    while (count--) {
        UART(DATA) = *bytes++;
        while (!(UART(STATE) & SENT)) {}
    }
}

uint32_t tw_port_counter(void) {
    uint32_t instructions;
    __asm__ volatile("csrr %0, minstret" : "=r"(instructions) : : "memory");
    return instructions;
}

/* Between kernels no interrupt is taken: the UART's only ends a sleep. */
void tw_port_alarm(uint32_t ticks) {
    __asm__ volatile("csrc mstatus, %0" : : "r"(ANY_INTERRUPT));
    __asm__ volatile("csrw mie, %0" : : "r"(ticks ? TIMER_INTERRUPT : UART_INTERRUPT));
    if (!ticks) return;
    MTIMECMP = MTIME + ticks / INSTRUCTIONS_PER_MTIME + 1;
    __asm__ volatile("csrs mstatus, %0" : : "r"(ANY_INTERRUPT));
}

void tw_port_reset(void) {
    FINISHER = 0x7777;
    for (;;) {}
}
