/* Freestanding: it needs only memcpy. */

#include "program.h"

static int32_t serially(tw_threads *self, tw_task task, void *closure, int32_t count) {
    (void)self;
    return count > 0 ? task(closure, 0, count, 0) : 0;
}

static const tw_threads one_thread = {serially};

static char *base_of(const tw_call *call, const tw_place *place) {
    return ((char *const *)call->groups[place->group])[place->index];
}

static int32_t take_step(const tw_step *step, const tw_place *places, const tw_call *call) {
    if (step->guarded) {
        if (!base_of(call, places)[places->offset]) return TW_OK;
        places++;
    }
    size_t count = step->kernel ? step->count : 2;
    for (size_t n = 0; n < count; n++) call->args[n] = base_of(call, &places[n]) + places[n].offset;
    if (step->kernel) return step->kernel(call->args, call->threads ? call->threads : (tw_threads *)&one_thread);
    if (call->args[0] != call->args[1]) __builtin_memcpy(call->args[0], call->args[1], step->count);
    return TW_OK;
}

int32_t tw_interpret(const tw_program *program, const tw_call *call) {
    for (uint32_t n = 0; n < program->need_count; n++) {
        const tw_place *need = &program->needs[n];
        if (!call->groups[need->group] || !base_of(call, need)) return TW_BAD_POINTER;
        if ((uintptr_t)base_of(call, need) & (need->offset - 1)) return TW_BAD_POINTER;
    }
    const tw_place *places = program->places;
    for (uint32_t n = 0; n < program->step_count; n++) {
        const tw_step *step = &program->steps[n];
#if __STDC_HOSTED__
        double start = call->seconds ? call->clock() : 0;
#endif
        int32_t status = take_step(step, places, call);
#if __STDC_HOSTED__
        if (call->seconds) call->seconds[n] = call->clock() - start;
#endif
        if (status != TW_OK) return status;
        places += step->guarded + (step->kernel ? step->count : 2);
    }
    return TW_OK;
}
