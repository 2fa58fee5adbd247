/* The start of a program that takes no arguments and has no constructors, such as a self-test. */

#include <stdlib.h>

int main(void);

void __main(void) {} /* MinGW's `main` calls it to run constructors. */

void mainCRTStartup(void) { exit(main()); }
