/* Stands in for an Arduino core: the little that the example calls, on the C library. */
#pragma once
#include <stdio.h>

struct Printer {
    void begin(long) {}
    void print(const char *text) { printf("%s", text); }
    void print(long number) { printf("%ld", number); }
    void print(unsigned long number) { printf("%lu", number); }
    void println(unsigned long number) { printf("%lu\n", number); }
};
extern Printer Serial;

inline unsigned long micros() { return 0; }
inline void delay(unsigned long) {}
void setup();
void loop();
