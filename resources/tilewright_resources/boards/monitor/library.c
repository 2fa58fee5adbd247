/* Lets the monitor call an exported library as it calls a kernel. PLACES lists the addresses of the model's INPUTS,
   its OUTPUTS and its pools. */

#include "lent_threads.h"

int32_t model_run(const void *inputs, const void *outputs, const void *pools);
int32_t model_reset(const void *pools);

/* Its one argument is a byte that is set for a reset. */
int32_t tw_call_library(void *const *args, tw_threads *threads) {
    static const uintptr_t places[] = {PLACES};
    const uintptr_t *pools = places + INPUTS + OUTPUTS;
    lend(threads);
    int32_t status = *(const char *)args[0] ? model_reset(pools) : model_run(places, places + INPUTS, pools);
    lend(NULL);
    return status;
}
