/* Windows' C library leaves it to each compiler to spell these in terms of its own. */

#include <stdarg.h>
#include <stdio.h>

int printf(const char *restrict format, ...) {
    va_list values;
    va_start(values, format);
    int length = __stdio_common_vfprintf(0, stdout, format, NULL, values);
    va_end(values);
    return length;
}

int snprintf(char *restrict text, size_t room, const char *restrict format, ...) {
    va_list values;
    va_start(values, format);
    int length = __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, room, format, NULL, values);
    va_end(values);
    return length;
}
