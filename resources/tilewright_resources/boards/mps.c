/* The port for Arm's MPS2 and MPS3 boards as QEMU emulates them. Each board's file gives the addresses. */

#include "port.h"

#define UART_DATA TW_REGISTER(UART + 0x00)
#define UART_STATE TW_REGISTER(UART + 0x04)
#define UART_CONTROL TW_REGISTER(UART + 0x08)
#define UART_INTERRUPTS TW_REGISTER(UART + 0x0c)
#define UART_DIVIDER TW_REGISTER(UART + 0x10)
#define WATCHDOG_LOAD TW_REGISTER(WATCHDOG + 0x00)
#define WATCHDOG_CONTROL TW_REGISTER(WATCHDOG + 0x08)
#define WATCHDOG_CLEAR TW_REGISTER(WATCHDOG + 0x0c)
#define NVIC_CLEAR_PENDING TW_REGISTER(0xe000e280 + UART_IRQ / 32 * 4)
#define NVIC_ENABLE TW_REGISTER(0xe000e100 + UART_IRQ / 32 * 4)

enum { SENDING = 1, RECEIVED = 2 };

void tw_port_init(void) {
    __asm__ volatile("cpsid i"); /* the UART's interrupt only ends a sleep */
    UART_DIVIDER = 16;
    UART_CONTROL = 0xb; /* send, receive, and interrupt on receiving */
    NVIC_ENABLE = 1u << UART_IRQ % 32;
    (void)UART_DATA; /* has QEMU offer the bytes that came during a reset */
}

uint8_t tw_port_read(void) {
    while (!(UART_STATE & RECEIVED)) {
        UART_INTERRUPTS = RECEIVED;
        NVIC_CLEAR_PENDING = 1u << UART_IRQ % 32;
        if (!(UART_STATE & RECEIVED)) __asm__ volatile("wfi");
    }
    return (uint8_t)UART_DATA;
}

void tw_port_write(const uint8_t *bytes, size_t count) {
    while (count--) {
        UART_DATA = *bytes++;
        while (UART_STATE & SENDING) {}
    }
}

/* QEMU has no DWT. This counter follows its virtual clock, which advances by the same time for each instruction. */
uint32_t tw_port_counter(void) { return TW_REGISTER(COUNTER); }

/* The watchdog, unlike SysTick, adds no instructions to a long kernel. */
void tw_port_alarm(uint32_t ticks) {
    WATCHDOG_CONTROL = 0;
    WATCHDOG_LOAD = ticks ? ticks / TICKS_PER_WATCHDOG_TICK : UINT32_MAX;
    WATCHDOG_CLEAR = 1;
    WATCHDOG_CONTROL = ticks != 0;
}
