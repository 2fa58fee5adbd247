/* The port for STM32F4 Nucleo-64 boards, whose ST-LINK is wired to USART2 on PA2 and PA3. The chip stays on the
   16 MHz clock that it starts with: the monitor counts cycles, and any board has that clock. */

#include "port.h"

#define RCC_AHB1ENR TW_REGISTER(0x40023830)
#define RCC_APB1ENR TW_REGISTER(0x40023840)
#define RCC_APB2ENR TW_REGISTER(0x40023844)
#define SYSCFG_MEMRMP TW_REGISTER(0x40013800)
#define GPIOA_MODER TW_REGISTER(0x40020000)
#define GPIOA_PUPDR TW_REGISTER(0x4002000c)
#define GPIOA_AFRL TW_REGISTER(0x40020020)
#define USART2_SR TW_REGISTER(0x40004400)
#define USART2_DR TW_REGISTER(0x40004404)
#define USART2_BRR TW_REGISTER(0x40004408)
#define USART2_CR1 TW_REGISTER(0x4000440c)

enum { CLOCK_HZ = 16000000, DIVIDER = (CLOCK_HZ + TW_BAUD / 2) / TW_BAUD };
enum { SRAM1 = 0x20000000, SRAM1_AT_ZERO = 3 };
enum { OVERRUN = 1 << 3, RECEIVED = 1 << 5, SENT = 1 << 6, ROOM_TO_SEND = 1 << 7 };

_Static_assert(DIVIDER >= 16 && DIVIDER * TW_BAUD > CLOCK_HZ / 50 * 49 && DIVIDER * TW_BAUD < CLOCK_HZ / 50 * 51,
               "a 16 MHz clock cannot make this baud rate; use 115200, 460800 or 1000000");

void tw_port_init(void) {
    RCC_AHB1ENR |= 1 << 0;  /* GPIOA */
    RCC_APB1ENR |= 1 << 17; /* USART2 */
    (void)RCC_APB1ENR;      /* a peripheral needs two cycles after its clock starts */
    GPIOA_AFRL = (GPIOA_AFRL & ~0xff00u) | 0x7700; /* alternate function 7 */
    GPIOA_PUPDR = (GPIOA_PUPDR & ~0xc0u) | 0x40;   /* a line with no driver stays idle */
    GPIOA_MODER = (GPIOA_MODER & ~0xf0u) | 0xa0;
    USART2_BRR = DIVIDER;
    USART2_CR1 = 1 << 13 | 1 << 3 | 1 << 2; /* on, send, receive */
}

/* At its own address SRAM1 is behind the system bus, where each fetch of code takes a further cycle. At address 0 the
   core reaches it as it does flash, over the code and data buses. An emulator may ignore the request. */
uintptr_t tw_port_map(uintptr_t start, size_t count) {
    (void)count;
    RCC_APB2ENR |= 1 << 14; /* SYSCFG */
    (void)RCC_APB2ENR;
    SYSCFG_MEMRMP = SRAM1_AT_ZERO;
    __asm__ volatile("dsb\nisb" ::: "memory");
    return (SYSCFG_MEMRMP & 7) == SRAM1_AT_ZERO ? start - SRAM1 : start;
}

/* Reading the status and then the data clears an overrun. */
uint8_t tw_port_read(void) {
    while (!(USART2_SR & (RECEIVED | OVERRUN))) {}
    return (uint8_t)USART2_DR;
}

void tw_port_write(const uint8_t *bytes, size_t count) {
    while (count--) {
        while (!(USART2_SR & ROOM_TO_SEND)) {}
        USART2_DR = *bytes++;
    }
    while (!(USART2_SR & SENT)) {}
}
