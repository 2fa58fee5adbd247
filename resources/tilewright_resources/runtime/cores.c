#define _GNU_SOURCE
#include "cores.h"

#if defined(__linux__)
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#ifndef TW_ROOT
#define TW_ROOT "" /* where /proc and /sys are */
#endif

#define LONGEST 1024
#define LEAST_CAPACITY_PERCENT 60 /* of the best core's: Arm's middle cores have more, and its little ones less */

/* The file's first line, which is empty if there is none. */
__attribute__((format(printf, 2, 3))) static const char *first_line(char *line, const char *format, ...) {
    char path[LONGEST];
    va_list parts;
    va_start(parts, format);
    vsnprintf(path, sizeof path, format, parts);
    va_end(parts);
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, LONGEST, file)) line[0] = 0;
    if (file) fclose(file);
    return line;
}

/* Skips the digits at `*text` and the character after them. 0 if there are none, as in "max" and "-1". */
static long long next_number(const char **text) {
    long long number = 0;
    for (; **text >= '0' && **text <= '9'; ++*text) number = 10 * number + (**text - '0');
    if (**text) ++*text;
    return number;
}

static long long number_in(const char *text) { return next_number(&text); }

/* In a list such as "0-3,8". */
static int is_listed(int processor, const char *list) {
    while (*list >= '0' && *list <= '9') {
        long long first = next_number(&list), last = list[-1] == '-' ? next_number(&list) : first;
        if (first <= processor && processor <= last) return 1;
    }
    return 0;
}

/* Intel's efficiency cores are listed, and Arm's have a low capacity. They count if nothing else is allowed. */
static int32_t fast_processors(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return INT32_MAX;
    char atoms[LONGEST], line[LONGEST];
    int16_t capacities[CPU_SETSIZE], best = 0;
    int32_t listed = 0, fast = 0;
    first_line(atoms, TW_ROOT "/sys/devices/cpu_atom/cpus");
    for (int n = 0; n < CPU_SETSIZE; n++) {
        if (!CPU_ISSET(n, &allowed) || is_listed(n, atoms)) continue;
        capacities[listed] = (int16_t)number_in(first_line(line, TW_ROOT "/sys/devices/system/cpu/cpu%d/cpu_capacity", n));
        if (capacities[listed] > best) best = capacities[listed];
        listed++;
    }
    while (listed--) fast += 100 * capacities[listed] >= LEAST_CAPACITY_PERCENT * best;
    return fast ? fast : CPU_COUNT(&allowed);
}

/* The group's own quota in processors, rounded up, or 0 if it has none. */
static long long quota_of(const char *group, int unified) {
    char line[LONGEST];
    const char *text = unified ? first_line(line, TW_ROOT "/sys/fs/cgroup%s/cpu.max", group)
                               : first_line(line, TW_ROOT "/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", group);
    long long share = next_number(&text);
    if (!unified && share) text = first_line(line, TW_ROOT "/sys/fs/cgroup/cpu%s/cpu.cfs_period_us", group);
    long long period = number_in(text);
    return period ? (share + period - 1) / period : 0;
}

/* A group is bound by all above it. In a container, the top one is its own, and those that it names may be missing. */
static int32_t within_quota(int32_t count) {
    char line[LONGEST];
    FILE *groups = fopen(TW_ROOT "/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group) continue;
        int unified = group == controllers + 1;
        *controllers = *group++ = ',';
        char *cpu = strstr(controllers, ",cpu,");
        if (!unified && !(cpu && cpu < group)) continue;
        for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
            *end = 0;
            long long quota = quota_of(group, unified);
            if (quota && quota < count) count = (int32_t)quota;
        }
    }
    if (groups) fclose(groups);
    return count;
}

int32_t tw_usable_processors(void) { return within_quota(fast_processors()); }

#elif defined(__APPLE__)
#include <stddef.h>
#include <sys/sysctl.h>

int32_t tw_usable_processors(void) {
    int32_t count = 0;
    size_t size = sizeof count;
    return sysctlbyname("hw.perflevel0.logicalcpu", &count, &size, NULL, 0) == 0 && count > 0 ? count : INT32_MAX;
}

#else
#include <stdlib.h>

#include "system.h"

/* Those of the affinity mask that are in its fastest class. The mask is of one group, of at most 64. */
int32_t tw_usable_processors(void) {
    DWORD_PTR allowed = 0, all;
    DWORD bytes = 0;
    int32_t count = 0, best = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
    char *records = malloc(bytes);
    if (!records || !GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &bytes)) bytes = 0;
    for (DWORD at = 0; at < bytes;) {
        const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *record = (void *)(records + at);
        const PROCESSOR_RELATIONSHIP *core = &record->Processor;
        DWORD_PTR own = core->GroupMask[0].Group ? 0 : core->GroupMask[0].Mask & allowed;
        int32_t rank = ((const BYTE *)core)[1]; /* EfficiencyClass, which MinGW 10's headers lack */
        if (own && rank > best) best = rank, count = 0;
        for (; own && rank == best; own &= own - 1) count++;
        at += record->Size;
    }
    free(records);
    return count ? count : INT32_MAX;
}

#endif
