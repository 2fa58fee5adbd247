/* The monitor: it takes kernels and their data into its arena, runs them, and reports what each costs.

   A request is a command's name, a NUL, 32-bit words and perhaps data. A reply is a status byte, words and perhaps
   data. Places are offsets into the arena. Serving a request twice does no harm, so a lost reply is asked for again. */

#include "frames.h"
#include "port.h"
#include "program.h"
#include "registry.h"

enum { PROTOCOL = 1, DAMAGED = 64, MOST_ARGUMENTS = 64, SWEEP_STRIDE = 32 };

#ifdef __thumb__
#define CODE_BIT 1
#else
#define CODE_BIT 0
#endif

typedef struct {
    uint32_t words[6];
    size_t word_count;
    tw_span data;
} reply;

static uint8_t *arena;
static size_t arena_bytes;
static uint32_t sequence;

static int32_t serially(tw_threads *self, tw_task task, void *closure, int32_t count) {
    (void)self;
    return count > 0 ? task(closure, 0, count, 0) : 0;
}

/* Start-up code that has several cores replaces this. */
__attribute__((weak)) tw_threads *tw_monitor_threads(uint32_t count) {
    static tw_threads one_thread = {serially};
    return count == 1 ? &one_thread : NULL;
}

/* The first `count` of these words, and no data. An initialiser would call memset, which would then have to be built. */
static void reply_with(reply *out, size_t count, uint32_t first, uint32_t second, uint32_t third) {
    out->words[0] = first, out->words[1] = second, out->words[2] = third;
    out->word_count = count;
    out->data = (tw_span){NULL, 0};
}

/* Moves the request's next words into `words`. */
static int take(tw_span *request, uint32_t *words, size_t count) {
    if (request->count / 4 < count) return 0;
    for (size_t n = 0; n < count; n++) words[n] = tw_word(request->bytes + 4 * n);
    *request = (tw_span){request->bytes + 4 * count, request->count - 4 * count};
    return 1;
}

static int inside(uint32_t offset, size_t count) { return offset <= arena_bytes && count <= arena_bytes - offset; }

static int32_t nothing(void *const *args, tw_threads *threads) {
    (void)args, (void)threads;
    return 0;
}

__attribute__((noinline)) static uint32_t timed(tw_kernel *volatile kernel, void *const *args, tw_threads *threads,
                                                uint32_t *status) {
    uint32_t start = tw_port_counter();
    *status = (uint32_t)kernel(args, threads);
    return tw_port_counter() - start;
}

/* -> protocol, the arena's address (two words) and size, the longest payload, the ticks of an empty kernel, and JSON */
static int32_t hello(tw_span *request, reply *out) {
    static const char description[] = TW_DESCRIPTION;
    uint32_t status, overhead = UINT32_MAX;
    (void)request;
    for (int n = 0; n < 3; n++) {
        uint32_t ticks = timed(nothing, NULL, NULL, &status);
        overhead = ticks < overhead ? ticks : overhead;
    }
    uint64_t address = (uintptr_t)arena;
    *out = (reply){{PROTOCOL, (uint32_t)address, (uint32_t)(address >> 32), (uint32_t)arena_bytes, TW_PAYLOAD_BYTES,
                    overhead},
                   6,
                   {(const uint8_t *)description, sizeof description - 1}};
    return TW_OK;
}

/* offset, data -> */
static int32_t store(tw_span *request, reply *out) {
    uint32_t offset;
    (void)out;
    if (!take(request, &offset, 1)) return TW_BAD_COUNT;
    if (!inside(offset, request->count)) return TW_BAD_POINTER;
    for (size_t n = 0; n < request->count; n++) arena[offset + n] = request->bytes[n];
    tw_port_sync(arena + offset, request->count);
    return TW_OK;
}

/* offset, count -> data */
static int32_t fetch(tw_span *request, reply *out) {
    uint32_t words[2];
    if (!take(request, words, 2)) return TW_BAD_COUNT;
    if (!inside(words[0], words[1])) return TW_BAD_POINTER;
    out->data = (tw_span){arena + words[0], words[1]};
    return TW_OK;
}

/* offset, count -> CRC */
static int32_t checksum(tw_span *request, reply *out) {
    int32_t status = fetch(request, out);
    reply_with(out, 1, tw_crc(0, out->data.bytes, out->data.count), 0, 0);
    return status;
}

/* offset, count, byte -> */
static int32_t fill(tw_span *request, reply *out) {
    uint32_t words[3];
    (void)out;
    if (!take(request, words, 3)) return TW_BAD_COUNT;
    if (!inside(words[0], words[1])) return TW_BAD_POINTER;
    for (size_t n = 0; n < words[1]; n++) arena[words[0] + n] = (uint8_t)words[2];
    return TW_OK;
}

/* offset, count -> . Reads the range, so that it takes the caches. */
static int32_t sweep(tw_span *request, reply *out) {
    int32_t status = fetch(request, out);
    for (size_t n = 0; n < out->data.count; n += SWEEP_STRIDE) (void)((const volatile uint8_t *)out->data.bytes)[n];
    out->data.count = 0;
    return status;
}

/* entry, most ticks, threads, the output's offset and size, arguments... -> the kernel's status, ticks, output's CRC */
static int32_t run(tw_span *request, reply *out) {
    enum { ENTRY, LIMIT, THREADS, OUTPUT, OUTPUT_BYTES, FIELDS };
    static void *args[MOST_ARGUMENTS];
    uint32_t words[FIELDS], offset, status;
    if (!take(request, words, FIELDS) || request->count > 4 * MOST_ARGUMENTS) return TW_BAD_COUNT;
    if (!inside(words[ENTRY], 2) || !inside(words[OUTPUT], words[OUTPUT_BYTES])) return TW_BAD_POINTER;
    for (size_t n = 0; take(request, &offset, 1); n++) {
        if (!inside(offset, 0)) return TW_BAD_POINTER;
        args[n] = arena + offset;
    }
    tw_threads *threads = tw_monitor_threads(words[THREADS]);
    if (!threads) return TW_BAD_COUNT;
    tw_port_alarm(words[LIMIT]);
    uint32_t ticks = timed((tw_kernel *)((uintptr_t)(arena + words[ENTRY]) | CODE_BIT), args, threads, &status);
    tw_port_alarm(0);
    tw_frames_init(); /* a kernel that ran wild may have spoilt its table */
    reply_with(out, 3, status, ticks, tw_crc(0, arena + words[OUTPUT], words[OUTPUT_BYTES]));
    return TW_OK;
}

static int32_t reset(tw_span *request, reply *out) {
    (void)request, (void)out;
    tw_monitor_abort(TW_OK, 0);
}

#define COMMANDS(X) X(hello) X(store) X(fetch) X(checksum) X(fill) X(sweep) X(run) X(reset)
#define PACKED(name) \
    static int32_t packed_##name(void *const *args, int32_t count) { \
        return count == 2 ? name(args[0], args[1]) : TW_BAD_COUNT; \
    }
#define NAME(name) #name "\0"
#define FUNCTION(name) packed_##name,

COMMANDS(PACKED)
static const tw_function functions[] = {COMMANDS(FUNCTION)};
static const tw_registry commands = {"\010\000" COMMANDS(NAME), functions};
_Static_assert(sizeof functions / sizeof *functions == 010, "the registry's names start with their number");

static int32_t serve(tw_span request, reply *out) {
    size_t length = 0;
    while (length < request.count && request.bytes[length]) length++;
    if (length++ == request.count) return TW_NAME_NOT_FOUND;
    tw_span rest = {request.bytes + length, request.count - length};
    return tw_registry_call(&commands, (const char *)request.bytes, (void *[]){&rest, out}, 2);
}

static void answer(uint8_t status, const reply *out) {
    tw_span parts[] = {{&status, 1}, {(const uint8_t *)out->words, 4 * out->word_count}, out->data};
    tw_frame_send(sequence, parts, 3);
}

void tw_monitor(uint8_t *start, size_t bytes) {
    arena = start;
    arena_bytes = bytes;
    tw_frames_init();
    for (;;) {
        tw_span request;
        reply out;
        reply_with(&out, 0, 0, 0, 0);
        int32_t status = tw_frame_receive(&sequence, &request) ? serve(request, &out) : DAMAGED;
        answer((uint8_t)status, &out);
    }
}

void tw_monitor_abort(uint8_t status, uint32_t cause) {
    tw_port_alarm(0);
    tw_frames_init();
    reply out;
    reply_with(&out, 1, cause, 0, 0);
    answer(status, &out);
    tw_port_reset();
}
