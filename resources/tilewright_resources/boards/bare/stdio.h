/* What a self-test needs of <stdio.h>, for a monitor. */
int tw_printf(const char *format, ...);

#define printf tw_printf
#define puts(text) tw_printf("%s\n", text)
