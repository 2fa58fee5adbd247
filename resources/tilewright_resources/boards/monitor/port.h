/* What the monitor needs of a board. A port for a Cortex-M needs only the first three functions, and one for RISC-V
   the first three and the last: the start-up code has weak versions of the others. */
#ifndef TW_PORT_H
#define TW_PORT_H

#include <stddef.h>
#include <stdint.h>

#define TW_REGISTER(address) (*(volatile uint32_t *)(address))

/* Starts the clocks, and the UART at TW_BAUD with 8 data bits, no parity and one stop bit. */
void tw_port_init(void);

/* Waits for a byte. After an overrun or a framing error it carries on: the frame's CRC will tell. */
uint8_t tw_port_read(void);

/* Returns when the last byte has left the UART, since a reset may follow. */
void tw_port_write(const uint8_t *bytes, size_t count);

/* Counts up, and wraps at 2^32. */
uint32_t tw_port_counter(void);

/* Has an interrupt call tw_monitor_abort(TW_HUNG, 0) after at least `ticks` of the counter. 0 cancels that. */
void tw_port_alarm(uint32_t ticks);

/* Makes the arena fit to run code from, after tw_port_init. Returns the address at which to use it. */
uintptr_t tw_port_map(uintptr_t start, size_t count);

/* Makes bytes that were just written safe to execute. A port that turns caches on must replace it. */
void tw_port_sync(void *start, size_t count);

_Noreturn void tw_port_reset(void);

/* What the monitor offers to start-up code and ports. */

enum { TW_FAULTED = 65, TW_HUNG = 66 };

/* Serves requests for ever. Kernels and their data go in the arena. */
_Noreturn void tw_monitor(uint8_t *arena, size_t arena_bytes);

/* Answers the request that is being served with this status and the processor's cause, and resets. */
_Noreturn void tw_monitor_abort(uint8_t status, uint32_t cause);

#endif
