/* Stands in for host.c beside a library in the arena: nothing there can start threads, so the monitor lends its own.
   Nor can anything ask the CPU, so only the baseline runs. */

#include "host.h"

#if __STDC_HOSTED__
static tw_threads *lent;

int32_t tw_host_interpret(tw_host *host, const tw_program *program, tw_call *call) {
    tw_version *baseline = host->versions;
    call->threads = lent;
    lent = NULL; /* the image is again what the host sent, unless it has constants to make */
    if (baseline->preparing->step_count && !baseline->preparer) baseline->preparer = !tw_interpret(baseline->preparing, call);
    return tw_interpret(program, call);
}

int32_t tw_host_limit(tw_host *host, int32_t count) { return (void)host, (void)count, TW_BAD_COUNT; }
const char *tw_host_version(tw_host *host) { return host->versions->name; }
int32_t tw_host_choose(tw_host *host, const char *version) { return (void)host, (void)version, TW_UNSUPPORTED_CPU; }
void tw_host_stop(tw_host *host) { (void)host; }
void tw_host_unload(tw_host *host) { (void)host; }

/* For the next call. */
static void lend(tw_threads *threads) { lent = threads; }
#else
static void lend(tw_threads *threads) { (void)threads; }
#endif
