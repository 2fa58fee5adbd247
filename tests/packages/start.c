/* Starts newlib on one of QEMU's MPS2 boards, with the FPU on. */
void _start(void);

static void reset(void) {
    *(volatile unsigned *)0xe000ed88 |= 0xf << 20;
    __asm__ volatile("dsb\nisb" ::: "memory");
    _start();
}

__attribute__((section(".vectors"))) void *const vectors[] = {(void *)0x20100000, reset};
