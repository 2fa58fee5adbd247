#define _GNU_SOURCE
#include "pages.h"

#ifdef __linux__
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define HUGE_PAGE ((uintptr_t)2 << 20)
#define MOVED_AT_ONCE (8 * HUGE_PAGE) /* the most that is ever in memory twice */
#define COLLAPSE 25                   /* MADV_COLLAPSE, which headers before Linux 6.1 lack */

static char *rounded_up(const void *address) { return (char *)(((uintptr_t)address + HUGE_PAGE - 1) & -HUGE_PAGE); }

static char *rounded_down(const void *address) { return (char *)((uintptr_t)address & -HUGE_PAGE); }

static int are_offered(void) {
    char setting[64] = "";
    int file = open("/sys/kernel/mm/transparent_hugepage/enabled", O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t length = read(file, setting, sizeof setting - 1);
    close(file);
    if (length <= 0 || strstr(setting, "[never]")) return 0;
    return getpagesize() == 4096 && prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) != 1;
}

void tw_ask_for_huge_pages(void *start, size_t bytes) {
    char *first = rounded_up(start), *end = rounded_down((char *)start + bytes);
    if (first >= end || !are_offered()) return;
    madvise(first, (size_t)(end - first), MADV_HUGEPAGE);
    madvise(first, (size_t)(end - first), COLLAPSE);
}

static int move(char *first, size_t bytes) {
    char *room = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return 0;
    char *copy = rounded_up(room);
    int moved = madvise(copy, bytes, MADV_HUGEPAGE) == 0 &&
                mprotect(memcpy(copy, first, bytes), bytes, PROT_READ) == 0 &&
                mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, first) != MAP_FAILED;
    /* Another thread may already have been given the addresses that the copy has left. */
    if (!moved) munmap(copy, bytes);
    if (copy > room) munmap(room, (size_t)(copy - room));
    munmap(copy + bytes, (size_t)(room + HUGE_PAGE - copy));
    return moved;
}

void tw_move_to_huge_pages(const void *start, size_t bytes) {
    char *first = rounded_up(start), *end = rounded_down((const char *)start + bytes);
    if (first >= end || !are_offered()) return;
    for (; first < end; first += MOVED_AT_ONCE) {
        size_t left = (size_t)(end - first);
        if (!move(first, left < MOVED_AT_ONCE ? left : MOVED_AT_ONCE)) return;
    }
}

#else

void tw_ask_for_huge_pages(void *start, size_t bytes) { (void)start, (void)bytes; }

void tw_move_to_huge_pages(const void *start, size_t bytes) { (void)start, (void)bytes; }

#endif
