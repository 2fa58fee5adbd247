/* Lets the monitor call an exported library as it calls a kernel. PLACES lists the addresses of the model's INPUTS,
   its OUTPUTS and its pools. */

#include "host.h"

int32_t model_run(const void *inputs, const void *outputs, const void *pools);
int32_t model_reset(const void *pools);

#if __STDC_HOSTED__
/* These stand in for host.c: nothing in the arena can start threads, so the monitor lends its own. */
static tw_threads *lent;

int32_t tw_host_interpret(tw_host *host, const tw_program *program, tw_call *call) {
    (void)host;
    call->threads = lent;
    lent = NULL; /* the image is again what the host sent */
    return tw_interpret(program, call);
}

int32_t tw_host_limit(tw_host *host, int32_t count) { return (void)host, (void)count, TW_BAD_COUNT; }
void tw_host_stop(tw_host *host) { (void)host; }
void tw_host_unload(tw_host *host) { (void)host; }
#endif

/* Its one argument is a byte that is set for a reset. */
int32_t tw_call_library(void *const *args, tw_threads *threads) {
    static const uintptr_t places[] = {PLACES};
#if __STDC_HOSTED__
    lent = threads;
#endif
    (void)threads;
    if (*(const char *)args[0]) return model_reset(places + INPUTS + OUTPUTS);
    return model_run(places, places + INPUTS, places + INPUTS + OUTPUTS);
}
