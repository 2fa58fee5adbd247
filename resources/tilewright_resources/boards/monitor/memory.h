/* What start-up code does with the symbols of firmware.ld.in. */
#ifndef TW_MEMORY_H
#define TW_MEMORY_H

#include "port.h"

extern uint32_t tw_stack_bottom[], tw_stack_top[], tw_data_image[], tw_data[], tw_data_end[], tw_bss[], tw_bss_end[];
extern uint8_t tw_arena[], tw_arena_end[];

static inline _Noreturn void tw_boot(void) {
    const uint32_t *image = tw_data_image;
    for (volatile uint32_t *word = tw_data; word < tw_data_end; word++) *word = *image++;
    for (volatile uint32_t *word = tw_bss; word < tw_bss_end; word++) *word = 0;
    tw_port_init();
    tw_port_alarm(0);
    const size_t count = (uintptr_t)tw_arena_end - (uintptr_t)tw_arena;
    tw_monitor((uint8_t *)tw_port_map((uintptr_t)tw_arena, count), count);
}

#endif
