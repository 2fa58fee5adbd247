/* The monitor as a program for a sanitiser to watch. Its line is its standard input and output. */

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

#include "port.h"
#include "threads.h"

static jmp_buf start;

uint8_t tw_port_read(void) {
    int byte = getchar();
    if (byte == EOF) exit(0);
    return (uint8_t)byte;
}

void tw_port_write(const uint8_t *bytes, size_t count) { fwrite(bytes, 1, count, stdout); }
uint32_t tw_port_counter(void) { return 0; }
void tw_port_alarm(uint32_t ticks) { (void)ticks; }
void tw_port_sync(void *bytes, size_t count) { (void)bytes, (void)count; }
void tw_port_reset(void) { longjmp(start, 1); }

/* So that a request to run is checked in full, and then refused: the arena holds no code. */
tw_threads *tw_monitor_threads(uint32_t count) {
    (void)count;
    return NULL;
}

int main(void) {
    static uint8_t arena[ARENA_BYTES];
    setjmp(start);
    tw_monitor(arena, sizeof arena);
}
