/* Freestanding: it needs no C library. */

#include "program.h"

static int32_t serially(tw_threads *self, tw_task task, void *closure, int32_t count) {
    (void)self;
    return count > 0 ? task(closure, 0, count, 0) : 0;
}

static const tw_threads one_thread = {serially};

#if TW_HAS_SYSTEM
#define copy __builtin_memcpy
#else
/* Not memcpy, whose size and speed differ from one C library to the next. */
static void copy(void *to, const void *from, size_t bytes) {
    typedef struct __attribute__((may_alias)) { uint32_t words[4]; } block;
    typedef struct __attribute__((may_alias, packed)) { uint32_t word; } word;
    char *goal = to;
    const char *source = from;
    if (((uintptr_t)to | (uintptr_t)from) % sizeof(uint32_t) == 0)
#pragma GCC unroll 1
        for (; bytes >= sizeof(block); bytes -= sizeof(block), goal += sizeof(block), source += sizeof(block))
            for (int n = 0; n < 4; n++) ((block *)goal)->words[n] = ((const block *)source)->words[n];
#pragma GCC unroll 1
    for (; bytes >= sizeof(word); bytes -= sizeof(word), goal += sizeof(word), source += sizeof(word))
        ((word *)goal)->word = ((const word *)source)->word;
    while (bytes--) *goal++ = *source++;
}
#endif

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
    if (call->args[0] != call->args[1]) copy(call->args[0], call->args[1], step->count);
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
#if TW_HAS_SYSTEM
        double start = call->seconds ? call->clock() : 0;
#endif
        int32_t status = take_step(step, places, call);
#if TW_HAS_SYSTEM
        if (call->seconds) call->seconds[n] = call->clock() - start;
#endif
        if (status != TW_OK) return status;
        places += step->guarded + (step->kernel ? step->count : 2);
    }
    return TW_OK;
}
