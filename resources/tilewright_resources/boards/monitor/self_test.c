/* Lets the monitor call a package's selftest.c as it calls a kernel. What that prints goes to LOG_BYTES of the arena. */

#include <stdarg.h>

#include "lent_threads.h"

int tw_self_test_main(void);

static char *next, *end;

static void put(char letter) {
    if (next < end) *next++ = letter;
}

static void put_text(const char *text) {
    while (*text) put(*text++);
}

static void put_number(unsigned long number) {
    if (number >= 10) put_number(number / 10);
    put((char)('0' + number % 10));
}

/* The host has the routines to print a double, so it gets the bytes: <000000000000f03f>. */
static void put_bytes_of(double value) {
    const unsigned char *bytes = (const unsigned char *)&value;
    put('<');
    for (unsigned n = 0; n < 2 * sizeof value; n++) put("0123456789abcdef"[bytes[n / 2] >> (n % 2 ? 0 : 4) & 15]);
    put('>');
}

/* Knows %s, %d of a status, %lu and %.9g. */
int tw_printf(const char *format, ...) {
    va_list values;
    va_start(values, format);
    for (; *format; format++) {
        if (*format != '%') {
            put(*format);
            continue;
        }
        while (*format != 's' && *format != 'd' && *format != 'u' && *format != 'g') format++;
        if (*format == 's') put_text(va_arg(values, const char *));
        else if (*format == 'd') put_number((unsigned long)va_arg(values, int));
        else if (*format == 'u') put_number(va_arg(values, unsigned long));
        else put_bytes_of(va_arg(values, double));
    }
    va_end(values);
    return 0;
}

int32_t tw_call_self_test(void *const *args, tw_threads *threads) {
    next = args[0];
    end = next + LOG_BYTES;
    lend(threads);
    return tw_self_test_main();
}
