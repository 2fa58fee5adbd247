/* The port for an nRF51 as QEMU emulates it: with a SysTick, and with a UART that needs no pins and no baud rate. */

#include "port.h"

#define UART(offset) TW_REGISTER(0x40002000 + (offset))

enum { START_RECEIVING = 0x000, START_SENDING = 0x008, RECEIVED = 0x108, SENT = 0x11c, ENABLE = 0x500 };
enum { INCOMING = 0x518, OUTGOING = 0x51c };

void tw_port_init(void) {
    UART(ENABLE) = 4;
    UART(START_RECEIVING) = 1;
    UART(START_SENDING) = 1;
}

uint8_t tw_port_read(void) {
    while (!UART(RECEIVED)) {}
    UART(RECEIVED) = 0;
    return (uint8_t)UART(INCOMING);
}

void tw_port_write(const uint8_t *bytes, size_t count) {
    while (count--) {
        UART(SENT) = 0;
        UART(OUTGOING) = *bytes++;
        while (!UART(SENT)) {}
    }
}
