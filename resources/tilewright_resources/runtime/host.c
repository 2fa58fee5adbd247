/* Built for the architecture's oldest CPU, so that it can refuse one that lacks what the kernels use. */

#include "host.h"

#include <stdatomic.h>

#include "cores.h"
#include "pages.h"
#include "system.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* In order: 1.ECX, 7.EBX, 7.ECX, 7.EDX, 7.1.EAX, 7.1.EDX, 0x80000001.ECX, and the registers that the system saves. */
static void read_cpu(uint32_t *words) {
    uint32_t a, b, c, d;
    __get_cpuid(1, &a, &b, &words[0], &d);
    __get_cpuid_count(7, 0, &a, &words[1], &words[2], &words[3]);
    __get_cpuid_count(7, 1, &words[4], &b, &c, &words[5]);
    __get_cpuid(0x80000001, &a, &b, &words[6], &d);
    if (words[0] >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(words[7]), "=d"(d) : "c"(0));
#ifdef __APPLE__
    words[7] |= 0xe0; /* macOS turns the AVX-512 registers on at their first use */
#endif
}

#elif (defined(__aarch64__) || defined(__arm__)) && defined(__linux__)
#include <sys/auxv.h>

static void read_cpu(uint32_t *words) {
    words[0] = (uint32_t)getauxval(AT_HWCAP);
    words[1] = (uint32_t)getauxval(AT_HWCAP2);
}

#elif defined(__aarch64__) && (defined(__APPLE__) || defined(_WIN32))

/* These systems answer one question at a time. The answers go where Linux has them; the rest is taken as present. */
#define DOTPROD (1u << 20)
#define I8MM (1u << 13)
#define BF16 (1u << 14)

#ifdef __APPLE__
#include <sys/sysctl.h>

static int has(const char *name) {
    int32_t value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

static void read_cpu(uint32_t *words) {
    words[0] = UINT32_MAX;
    words[1] = ~(I8MM * !has("hw.optional.arm.FEAT_I8MM") | BF16 * !has("hw.optional.arm.FEAT_BF16"));
}
#else
enum { ASK_DOTPROD = 43, ASK_I8MM = 66, ASK_BF16 = 68 };

static void read_cpu(uint32_t *words) {
    words[0] = ~(DOTPROD * !IsProcessorFeaturePresent(ASK_DOTPROD));
    words[1] = ~(I8MM * !IsProcessorFeaturePresent(ASK_I8MM) | BF16 * !IsProcessorFeaturePresent(ASK_BF16));
}
#endif

#else

static void read_cpu(uint32_t *words) {
    for (int n = 0; n < TW_CPU_WORDS; n++) words[n] = UINT32_MAX;
}

#endif

#if defined(__x86_64__) && defined(__linux__)
extern long syscall(long, ...);

/* Linux lends AMX's registers only to a process that has asked, and may refuse. */
static int may_use_tiles(void) {
    const long arch_prctl = 158, request_permission = 0x1023, tile_data = 18;
    return !syscall(arch_prctl, request_permission, tile_data);
}
#else
static int may_use_tiles(void) { return 1; }
#endif

static int cpu_suffices(const tw_version *version) {
    uint32_t words[TW_CPU_WORDS] = {0};
    read_cpu(words);
    for (int n = 0; n < TW_CPU_WORDS; n++)
        if (version->cpu_needs[n] & ~words[n]) return 0;
    return !version->uses_tiles || may_use_tiles();
}

/* Asking the CPU takes tens of microseconds in a virtual machine, so a good answer is kept. */
static tw_version *version_of(tw_host *host) {
    tw_version *chosen = atomic_load_explicit(&host->chosen, memory_order_relaxed);
    for (int32_t n = host->version_count; !chosen && n--;)
        if (cpu_suffices(&host->versions[n]) && atomic_compare_exchange_strong(&host->chosen, &chosen, &host->versions[n]))
            return &host->versions[n];
    return chosen;
}

const char *tw_host_version(tw_host *host) {
    const tw_version *version = version_of(host);
    return version ? version->name : NULL;
}

/* A Windows library has no C runtime. */
static int same_text(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a == *b;
}

int32_t tw_host_choose(tw_host *host, const char *name) {
    for (int32_t n = 0; name && n < host->version_count; n++) {
        if (!same_text(name, host->versions[n].name)) continue;
        if (!cpu_suffices(&host->versions[n])) return TW_UNSUPPORTED_CPU;
        atomic_store(&host->chosen, &host->versions[n]);
        return TW_OK;
    }
    if (name) return TW_NAME_NOT_FOUND;
    atomic_store(&host->chosen, NULL);
    return version_of(host) ? TW_OK : TW_UNSUPPORTED_CPU;
}

/* A forked child inherits the count of calls and the pool, but neither the callers nor the workers. */
static uint32_t this_process(const tw_host *host) {
    return host->max_threads > 1 || host->owns_workspace ? (uint32_t)process_id() : 0;
}

/* Returns how many other calls are running. */
static uint32_t enter(tw_host *host, uint64_t process) {
    uint64_t before = atomic_load(&host->calls), others;
    do others = before >> 32 == process ? (uint32_t)before : 0;
    while (!atomic_compare_exchange_weak(&host->calls, &before, process << 32 | (others + 1)));
    return (uint32_t)others;
}

static int32_t leave(tw_host *host, int32_t status) {
    atomic_fetch_sub(&host->calls, 1);
    return status;
}

/* An inherited pool is not freed, since another thread may be looking at it. */
static tw_threads *threads_of(tw_host *host, uint32_t process) {
    tw_threads *existing = atomic_load(&host->threads);
    if (host->max_threads == 1 || (existing && tw_threads_process(existing) == process)) return existing;
    tw_threads *created = tw_threads_create(host->max_threads);
    if (!created) return NULL;
    int32_t count = atomic_load(&host->thread_count);
    if (!count) count = tw_usable_processors();
    if (count < host->max_threads) tw_threads_limit(created, count);
    if (atomic_compare_exchange_strong(&host->threads, &existing, created)) return created;
    tw_threads_destroy(created);
    return existing;
}

static int is_new(tw_host *host, void *pool) {
    for (int n = 0; n < TW_REMEMBERED_POOLS; n++)
        if (atomic_load_explicit(&host->recent_pools[n], memory_order_relaxed) == pool) return 0;
    atomic_store(&host->recent_pools[atomic_fetch_add(&host->pools_seen, 1) % TW_REMEMBERED_POOLS], pool);
    return 1;
}

static void use_huge_pages(tw_host *host, const tw_call *call) {
    for (const tw_large_pool *pool = host->large_pools; pool->bytes; pool++) {
        void *const *group = call->groups[pool->group];
        void *start = group ? group[pool->index] : NULL;
        if (start && is_new(host, start)) tw_ask_for_huge_pages(start, pool->bytes, (int)pool->constant);
    }
}

/* Other callers wait. A child that was forked meanwhile starts again, since nothing will finish its copy. */
static void prepare(tw_host *host, tw_version *version, tw_call call) {
    uint64_t seen;
    while ((seen = atomic_load_explicit(&version->preparer, memory_order_acquire)) != UINT64_MAX) {
        uint64_t own = (uint64_t)(uint32_t)process_id() + 1;
        if (seen == own || !atomic_compare_exchange_strong(&version->preparer, &seen, own)) {
            thread_yield();
            continue;
        }
        call.seconds = NULL;
        use_huge_pages(host, &call);
        tw_interpret(version->preparing, &call); /* Folding has checked every index, so it cannot fail. */
        atomic_store_explicit(&version->preparer, UINT64_MAX, memory_order_release);
    }
}

int32_t tw_host_interpret(tw_host *host, const tw_program *programs, tw_call *call) {
    tw_version *version = version_of(host);
    if (!version) return TW_UNSUPPORTED_CPU;
    const tw_program *program = &programs[version - host->versions];
    uint32_t process = this_process(host);
    if (enter(host, process) && host->owns_workspace) return leave(host, TW_BUSY);
    if (program->step_count) use_huge_pages(host, call);
    call->threads = threads_of(host, process);
    call->clock = tw_seconds;
    if (version->preparing->step_count) prepare(host, version, *call);
    return leave(host, tw_interpret(program, call));
}

int32_t tw_host_limit(tw_host *host, int32_t thread_count) {
    if (thread_count < 1 || thread_count > host->max_threads) return TW_BAD_COUNT;
    atomic_store(&host->thread_count, thread_count);
    tw_threads *threads = threads_of(host, this_process(host));
    if (threads) tw_threads_limit(threads, thread_count);
    return TW_OK;
}

void tw_host_stop(tw_host *host) {
    tw_threads *threads = atomic_load(&host->threads);
    if (threads) tw_threads_stop(threads);
}

/* The pool is taken away first, so that a call which is not counted here cannot find it. */
void tw_host_unload(tw_host *host) {
    tw_threads *threads = atomic_exchange(&host->threads, NULL);
    uint64_t calls = atomic_load(&host->calls);
    if (threads && (!(uint32_t)calls || calls >> 32 != this_process(host))) tw_threads_destroy(threads);
}
