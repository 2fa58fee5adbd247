/* Times kernels on a CPU, with the caches as a running model leaves them, and measures the CPU's peaks. */

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <time.h>
#endif

typedef struct tw_threads tw_threads;
typedef int32_t (*tw_task)(void *closure, int32_t begin, int32_t end, int32_t thread);
struct tw_threads {
    int32_t (*parallel)(tw_threads *self, tw_task task, void *closure, int32_t count);
};

typedef struct {
    int32_t (*kernel)(void *const *args, tw_threads *threads);
    void *const *args;
    const uint8_t *guard; /* the kernel runs only if this is NULL or points at a true value */
} tw_call;

typedef struct {
    char *start;
    size_t bytes;
} tw_span;

/* What happens to the caches before a kernel runs, in this order. */
typedef struct {
    tw_span flushed;        /* leaves every cache */
    tw_span swept;          /* is read, as the rest of the model would be, which clears the nearer caches */
    const tw_span *written; /* are rewritten, as by the kernels that produce them */
    int32_t written_count;
    int32_t parts;       /* the number of threads that share this work */
    int32_t quick_flush; /* the CPU has CLFLUSHOPT */
} tw_scene;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#ifdef __aarch64__
#define CHAINS 24 /* independent sums: enough to hide the latency of every FMA unit */
#else
#define CHAINS 12
#endif

#define LINE 64

static double now(void) {
#ifdef _WIN32
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
#else
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_RAW, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
#endif
}

/* The seconds for which this thread has run, or 0 where the system cannot tell. */
static double running_time(void) {
#ifdef __linux__
    struct timespec time;
    if (clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0) return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
#endif
    return 0;
}

/* Sandboxes count running time in ticks of some milliseconds, which would make a kernel seem to take none. */
static int32_t running_time_is_fine(void) {
    double first = running_time(), second = running_time(), third = running_time();
    return first < second && second < third && third - first < 1e-4;
}

static tw_span part_of(tw_span whole, int32_t begin, int32_t end, int32_t parts) {
    size_t lines = (whole.bytes + LINE - 1) / LINE;
    size_t first = lines * (size_t)begin / (size_t)parts, last = lines * (size_t)end / (size_t)parts;
    return (tw_span){whole.start + first * LINE, (last - first) * LINE};
}

static void flush(tw_span span, int32_t quick) {
    for (size_t at = 0; at < span.bytes; at += LINE) {
#if defined(__x86_64__)
        if (quick) __asm__ volatile("clflushopt (%0)" : : "r"(span.start + at) : "memory");
        else __builtin_ia32_clflush(span.start + at);
#elif defined(__aarch64__)
        __asm__ volatile("dc civac, %0" : : "r"(span.start + at) : "memory");
#endif
    }
#if defined(__x86_64__)
    __builtin_ia32_mfence();
#elif defined(__aarch64__)
    __asm__ volatile("dsb ish" : : : "memory");
#endif
}

static int32_t set_scene(void *closure, int32_t begin, int32_t end, int32_t thread) {
    const tw_scene *scene = closure;
    flush(part_of(scene->flushed, begin, end, scene->parts), scene->quick_flush);
    tw_span swept = part_of(scene->swept, begin, end, scene->parts);
    for (size_t at = 0; at < swept.bytes; at += LINE) (void)*(volatile char *)(swept.start + at);
    for (int32_t n = 0; n < scene->written_count; n++) {
        tw_span span = part_of(scene->written[n], begin, end, scene->parts);
        for (volatile char *at = span.start; at < span.start + span.bytes; at += LINE) *at = *at;
    }
    return 0;
}

/* Runs the calls in order, after setting the scene if there is one. Returns their statuses, ORed.
 * A thread that works alone is not charged for the time that other programs take on its core. */
EXPORT int32_t tw_time_calls(const tw_call *calls, int32_t count, tw_scene *scene, tw_threads *threads,
                             int32_t thread_count, double *seconds) {
    int32_t status = 0, alone = thread_count == 1 && running_time_is_fine();
    if (scene) threads->parallel(threads, set_scene, scene, scene->parts);
    double ran = alone ? running_time() : 0;
    for (int32_t n = 0; n < count; n++) {
        double start = now(), had_run = ran;
        if (!calls[n].guard || *calls[n].guard) status |= calls[n].kernel(calls[n].args, threads);
        seconds[n] = now() - start;
        if (alone && (ran = running_time()) - had_run < seconds[n]) seconds[n] = ran - had_run;
    }
    return status;
}

typedef struct {
    tw_span span;
    int32_t parts, rounds;
} probe;

/* Two tasks on vectors of one width: one only multiplies and adds, and one only reads. */
#define DEFINE_PROBES(BYTES, FEATURES)                                                                       \
    typedef float vector##BYTES __attribute__((vector_size(BYTES)));                                         \
    FEATURES static int32_t multiply_add##BYTES(void *closure, int32_t begin, int32_t end, int32_t thread) { \
        static volatile float tiny = 1e-12f;                                                                 \
        vector##BYTES sums[CHAINS], factor = (vector##BYTES){0} + tiny;                                      \
        for (int n = 0; n < CHAINS; n++) sums[n] = factor + (float)(n + 1);                                  \
        for (int32_t left = ((probe *)closure)->rounds * (end - begin); left > 0; left--) {                  \
            _Pragma("clang loop unroll(full)") for (int n = 0; n < CHAINS; n++) sums[n] += factor * sums[n]; \
        }                                                                                                    \
        volatile vector##BYTES kept;                                                                         \
        for (int n = 0; n < CHAINS; n++) kept = sums[n];                                                     \
        return 0;                                                                                            \
    }                                                                                                        \
    FEATURES static int32_t read##BYTES(void *closure, int32_t begin, int32_t end, int32_t thread) {         \
        const probe *job = closure;                                                                          \
        tw_span span = part_of(job->span, begin, end, job->parts);                                           \
        const volatile vector##BYTES *vectors = (const vector##BYTES *)span.start;                           \
        for (int32_t left = job->rounds; left > 0; left--) {                                                 \
            _Pragma("clang loop unroll_count(8)") for (size_t n = 0; n < span.bytes / BYTES; n++) {          \
                (void)vectors[n];                                                                            \
            }                                                                                                \
        }                                                                                                    \
        return 0;                                                                                            \
    }

DEFINE_PROBES(16, )
#ifdef __x86_64__
DEFINE_PROBES(32, __attribute__((target("avx2,fma"))))
DEFINE_PROBES(64, __attribute__((target("avx512f"), min_vector_width(512))))
#define PROBE(name, bytes) ((bytes) == 64 ? name##64 : (bytes) == 32 ? name##32 : name##16)
#else
#define PROBE(name, bytes) name##16
#endif

static double time_probe(tw_task task, probe job, tw_threads *threads) {
    double start = now();
    threads->parallel(threads, task, &job, job.parts);
    return now() - start;
}

/* Floating-point operations a second, on all threads together. */
EXPORT double tw_peak_flops(int32_t rounds, int32_t vector_bytes, tw_threads *threads, int32_t parts) {
    double seconds = time_probe(PROBE(multiply_add, vector_bytes), (probe){{NULL, 0}, parts, rounds}, threads);
    return 2.0 * CHAINS * (vector_bytes / 4) * rounds * parts / seconds;
}

/* Bytes a second, with each thread reading its own part of an aligned span over and over. */
EXPORT double tw_peak_bandwidth(char *start, size_t bytes, int32_t rounds, int32_t vector_bytes, tw_threads *threads,
                                int32_t parts) {
    probe job = {{start, bytes}, parts, rounds};
    return (double)bytes * rounds / time_probe(PROBE(read, vector_bytes), job, threads);
}
