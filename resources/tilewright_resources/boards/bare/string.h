/* What a library in portable C, and a self-test, need of <string.h>, for a monitor, which has no C library. */
#define memcpy __builtin_memcpy
#define memmove __builtin_memmove
