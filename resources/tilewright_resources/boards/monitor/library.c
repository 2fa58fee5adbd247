/* Lets the monitor call an exported library as it calls a kernel. PLACES lists the addresses of the model's INPUTS,
   its OUTPUTS and its pools. */

#include "lent_threads.h"

int32_t model_run(const void *inputs, const void *outputs, const void *pools);
int32_t model_reset(const void *pools);

/* Its one argument is a byte that is set for a reset. */
int32_t tw_call_library(void *const *args, tw_threads *threads) {
    static const uintptr_t places[] = {PLACES};
    lend(threads);
    if (*(const char *)args[0]) return model_reset(places + INPUTS + OUTPUTS);
    return model_run(places, places + INPUTS, places + INPUTS + OUTPUTS);
}
