/* What a library in portable C needs of <string.h>, for a monitor, which has no C library. */
#define memmove __builtin_memmove
