/* Windows grows a stack one page at a time, so a function with a larger frame first calls this, with the frame's bytes
   in RAX. It reads each page in turn, and changes no register. MinGW's compilers have one, and MSVC's has another name. */

__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "    push %rax\n"
        "    push %rcx\n"
        "    lea 24(%rsp), %rcx\n"
        "    jmp 2f\n"
        "1:  sub $4096, %rcx\n"
        "    sub $4096, %rax\n"
        "    test %rcx, (%rcx)\n"
        "2:  cmp $4096, %rax\n"
        "    ja 1b\n"
        "    sub %rax, %rcx\n"
        "    test %rcx, (%rcx)\n"
        "    pop %rcx\n"
        "    pop %rax\n"
        "    ret\n");
