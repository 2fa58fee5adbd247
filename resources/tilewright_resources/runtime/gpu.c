#include "gpu.h"

#include "system.h"

#define TRY(call) (void)(status == TW_OK && (status = (call)))

/* For the status words, which come first in the device's memory: those of an index, a size and a bound. */
static const int32_t no_failure[3] = {0};

#ifdef _WIN32
static void watch_for_exit(tw_gpu *gpu) { (void)gpu; }
#else
int __cxa_atexit(void (*handler)(void *), void *argument, void *owner);
void __cxa_finalize(void *owner);

static void note_exit(void *gpu) { ((tw_gpu *)gpu)->is_exiting = 1; }

/* At exit, a driver may have taken itself apart before this library's destructor runs, but this handler runs earlier. */
static void watch_for_exit(tw_gpu *gpu) { __cxa_atexit(note_exit, gpu, gpu); }

void tw_gpu_unload(tw_gpu *gpu) {
    if (gpu->is_exiting || !gpu->process) return;
    tw_gpu_stop(gpu);
    __cxa_finalize(gpu); /* or the handler would outlive its code */
}
#endif

/* A forked child has the driver's state but not its threads, and would wait for them for ever. */
static int is_inherited(tw_gpu *gpu) { return gpu->process && gpu->process != process_id(); }

static int take_turn(tw_gpu *gpu) {
    if (is_inherited(gpu)) return 0;
    while (atomic_flag_test_and_set(&gpu->busy)) thread_yield();
    return 1;
}

static int32_t end_turn(tw_gpu *gpu, int32_t status) {
    atomic_flag_clear(&gpu->busy);
    return status == TW_BEYOND_GPU ? TW_GPU_FAILED : status;
}

static void free_all(tw_gpu *gpu) {
    const tw_driver *driver = gpu->driver();
    for (tw_gpu_program *program = gpu->programs; program < gpu->programs + gpu->program_count; program++) {
        if (program->sequence) driver->discard(program->sequence);
        program->sequence = NULL;
    }
    for (void **module = gpu->modules; module < gpu->modules + gpu->module_count; module++) {
        if (*module) driver->unload(*module);
        *module = NULL;
    }
    if (gpu->memory) driver->release(gpu->memory);
    gpu->memory = NULL;
    driver->close();
}

static int32_t prepare(tw_gpu *gpu) {
    if (gpu->memory) return TW_OK;
    const tw_driver *driver = gpu->driver();
    int32_t status = driver->open(&gpu->facts);
    if (status != TW_OK) return status;
    if (!atomic_exchange(&gpu->process, process_id())) watch_for_exit(gpu);
    void *stream = gpu->facts.stream;
    TRY(driver->allocate(gpu->bytes, &gpu->memory));
    for (uint32_t n = 0; n < gpu->module_count; n++) TRY(driver->load(gpu->sources[n], &gpu->modules[n]));
    for (tw_gpu_program *p = gpu->programs; p < gpu->programs + gpu->program_count; p++)
        if (p->command_count) TRY(driver->record(gpu->memory, gpu->modules, p->commands, p->command_count, &p->sequence));
    TRY(driver->transfer(gpu->memory, 0, (void *)no_failure, sizeof no_failure, TW_UPLOAD, stream));
    for (const tw_passage *c = gpu->constants; c < gpu->constants + gpu->constant_count; c++)
        TRY(driver->transfer(gpu->memory, c->offset, gpu->owned[c->index], c->bytes, TW_UPLOAD, stream));
    TRY(driver->wait(stream));
    if (status != TW_OK) free_all(gpu);
    return status;
}

static void *end_of(const tw_gpu_call *call, const tw_passage *passage) {
    void *const *group = call->groups[passage->group];
    return group ? group[passage->index] : NULL;
}

static int are_given(const tw_gpu_call *call, const tw_passage *passages, uint32_t count) {
    for (uint32_t n = 0; n < count; n++)
        if (!end_of(call, &passages[n])) return 0;
    return 1;
}

static const int32_t *sizes_of(const tw_gpu_call *call, const tw_gpu_program *program) {
    for (uint32_t n = 0; n < program->arrival_count; n++)
        if (program->arrivals[n].holds_sizes) return end_of(call, &program->arrivals[n]);
    return NULL;
}

static int32_t pass(tw_gpu *gpu, const tw_gpu_call *call, const int32_t *sizes, const tw_passage *passages,
                    uint32_t count, int32_t way) {
    int32_t status = TW_OK;
    void *stream = call->on_device ? call->stream : gpu->facts.stream;
    for (const tw_passage *p = passages; p < passages + count; p++) {
        uint64_t bytes = p->length ? p->length(sizes) : p->bytes;
        int32_t direction = call->on_device && !p->holds_sizes ? way + TW_COPY_IN : way;
        if (bytes) TRY(gpu->driver()->transfer(gpu->memory, p->offset, end_of(call, p), bytes, direction, stream));
    }
    return status;
}

static int32_t time_steps(tw_gpu *gpu, const tw_gpu_program *program, double *seconds) {
    const tw_driver *driver = gpu->driver();
    int32_t status = TW_OK;
    for (uint32_t n = 0, first = 0; n < program->step_count; first = program->step_ends[n++]) {
        void *sequence = NULL;
        seconds[n] = 0;
        if (program->step_ends[n] == first) continue;
        TRY(driver->record(gpu->memory, gpu->modules, program->commands + first, program->step_ends[n] - first, &sequence));
        TRY(driver->time(sequence, &seconds[n]));
        if (sequence) driver->discard(sequence);
    }
    return status;
}

/* Waits even after a failure, as a transfer that is under way may still be using the caller's memory. */
static int32_t finish(tw_gpu *gpu, void *stream, int32_t status) {
    const tw_driver *driver = gpu->driver();
    int32_t failed[3] = {0};
    if (gpu->checks_indices) TRY(driver->transfer(gpu->memory, 0, failed, sizeof failed, TW_DOWNLOAD, stream));
    int32_t waited = driver->wait(stream);
    TRY(waited);
    if (!(failed[0] | failed[1] | failed[2])) return status;
    TRY(driver->transfer(gpu->memory, 0, (void *)no_failure, sizeof no_failure, TW_UPLOAD, stream));
    TRY(driver->wait(stream));
    /* Later kernels run after one has failed, and may fail in turn, so the likeliest first cause is told. */
    return status != TW_OK ? status : failed[2] ? TW_OVER_BOUND : failed[1] ? TW_BAD_SIZE : TW_INDEX_OUT_OF_RANGE;
}

int32_t tw_gpu_run(tw_gpu *gpu, uint32_t number, const tw_gpu_call *call) {
    const tw_gpu_program *program = &gpu->programs[number];
    if (!are_given(call, program->arrivals, program->arrival_count)) return TW_BAD_POINTER;
    if (!are_given(call, program->departures, program->departure_count)) return TW_BAD_POINTER;
    const int32_t *sizes = sizes_of(call, program);
    if (program->takes && !program->takes(sizes)) return TW_BAD_SIZE;
    if (!program->command_count && !program->departure_count) return TW_OK;
    if (!take_turn(gpu)) return TW_GPU_FAILED;
    int32_t status = prepare(gpu);
    if (status != TW_OK) return end_turn(gpu, status);
    void *stream = call->on_device ? call->stream : gpu->facts.stream;
    TRY(pass(gpu, call, sizes, program->arrivals, program->arrival_count, TW_UPLOAD));
    if (call->seconds) TRY(time_steps(gpu, program, call->seconds));
    else if (program->sequence) TRY(gpu->driver()->play(program->sequence, stream));
    TRY(pass(gpu, call, sizes, program->departures, program->departure_count, TW_DOWNLOAD));
    return end_turn(gpu, call->on_device ? status : finish(gpu, stream, status));
}

int32_t tw_gpu_context(tw_gpu *gpu, void **context) {
    if (context) *context = NULL;
    if (!take_turn(gpu)) return TW_GPU_FAILED;
    int32_t status = prepare(gpu);
    if (context && status == TW_OK) *context = gpu->facts.context;
    return end_turn(gpu, status);
}

int32_t tw_gpu_wait(tw_gpu *gpu, void *stream) {
    if (!take_turn(gpu)) return TW_GPU_FAILED;
    return end_turn(gpu, gpu->memory ? finish(gpu, stream, TW_OK) : TW_OK);
}

void tw_gpu_stop(tw_gpu *gpu) {
    if (!take_turn(gpu)) return;
    if (gpu->memory) free_all(gpu);
    end_turn(gpu, TW_OK);
}

const char *tw_gpu_error(tw_gpu *gpu) {
    if (!is_inherited(gpu)) return gpu->driver()->error();
    return "this process was forked from one that had used the GPU; fork before the first call, or start a new program";
}
