/* The first NVIDIA GPU, through the driver API of CUDA 11.4 or later. A sequence is a CUDA graph.

   It shares the device's primary context with the rest of the process, and makes it current only while it is called.
   With TW_CHECK_AGAINST_CUDA_H, the declarations here are compared with the toolkit's. */

#include "loading.h"

#ifdef TW_CHECK_AGAINST_CUDA_H
#define __CUDA_API_VERSION_INTERNAL /* or its macros would swap the names looked up here for their newest versions */
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUjit_option, CUstreamCaptureMode;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream, *CUevent, *CUgraph, *CUgraphExec;
#endif

#define CONSTANTS(C)                                                                                    \
    C(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1) C(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 8) \
    C(CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 13) C(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                 \
    C(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75) C(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76) \
    C(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 20) C(CU_COMPUTEMODE_PROHIBITED, 2) C(CU_COMPUTEMODE_EXCLUSIVE_PROCESS, 3) \
    C(CU_JIT_ERROR_LOG_BUFFER, 5) C(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, 6)                                \
    C(CU_STREAM_NON_BLOCKING, 1) C(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1) C(CU_EVENT_DEFAULT, 0)

#define FUNCTIONS(F)                                                                                    \
    F(CUresult, cuInit, unsigned)                                                                       \
    F(CUresult, cuGetErrorName, CUresult, const char **)                                                \
    F(CUresult, cuDeviceGet, CUdevice *, int)                                                           \
    F(CUresult, cuDeviceGetName, char *, int, CUdevice)                                                 \
    F(CUresult, cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                              \
    F(CUresult, cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                        \
    F(CUresult, cuDevicePrimaryCtxRelease_v2, CUdevice)                                                 \
    F(CUresult, cuCtxPushCurrent_v2, CUcontext)                                                         \
    F(CUresult, cuCtxPopCurrent_v2, CUcontext *)                                                        \
    F(CUresult, cuCtxSynchronize, void)                                                                 \
    F(CUresult, cuStreamCreate, CUstream *, unsigned)                                                   \
    F(CUresult, cuStreamDestroy_v2, CUstream)                                                           \
    F(CUresult, cuStreamSynchronize, CUstream)                                                          \
    F(CUresult, cuStreamBeginCapture_v2, CUstream, CUstreamCaptureMode)                                 \
    F(CUresult, cuStreamEndCapture, CUstream, CUgraph *)                                                \
    F(CUresult, cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long)                \
    F(CUresult, cuGraphUpload, CUgraphExec, CUstream)                                                   \
    F(CUresult, cuGraphLaunch, CUgraphExec, CUstream)                                                   \
    F(CUresult, cuGraphDestroy, CUgraph)                                                                \
    F(CUresult, cuGraphExecDestroy, CUgraphExec)                                                        \
    F(CUresult, cuEventCreate, CUevent *, unsigned)                                                     \
    F(CUresult, cuEventRecord, CUevent, CUstream)                                                       \
    F(CUresult, cuEventSynchronize, CUevent)                                                            \
    F(CUresult, cuEventElapsedTime, float *, CUevent, CUevent)                                          \
    F(CUresult, cuEventDestroy_v2, CUevent)                                                             \
    F(CUresult, cuMemAlloc_v2, CUdeviceptr *, size_t)                                                   \
    F(CUresult, cuMemFree_v2, CUdeviceptr)                                                              \
    F(CUresult, cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)                      \
    F(CUresult, cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)                            \
    F(CUresult, cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                       \
    F(CUresult, cuModuleLoadDataEx, CUmodule *, const void *, unsigned, CUjit_option *, void **)        \
    F(CUresult, cuModuleGetFunction, CUfunction *, CUmodule, const char *)                              \
    F(CUresult, cuModuleUnload, CUmodule)                                                               \
    F(CUresult, cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      unsigned, CUstream, void **, void **)

#ifdef TW_CHECK_AGAINST_CUDA_H
CONSTANTS(SAME_VALUE)
FUNCTIONS(SAME_TYPE)
#else

enum { CONSTANTS(ENUMERATOR) };
FUNCTIONS(DECLARE)

static CUdevice device;
static int compute_mode;
static CUcontext context;
static CUstream own_stream;
static atomic_bool used_callers_stream;

/* Keeps the first failure in `*status`, and says whether there has been none. */
static int went_well(int32_t *status, const char *call, CUresult result) {
    const char *name = NULL;
    if (result == 0 || *status != TW_OK) return *status == TW_OK;
    cuGetErrorName(result, &name);
    *status = FAIL(TW_GPU_FAILED, "%s returned %s (%d)", call, name ? name : "an unknown error", result);
    return 0;
}

/* TRY makes its call only if all has gone well so far, and ALWAYS makes it anyway. */
#define ALWAYS(function, ...) went_well(&status, #function, function(__VA_ARGS__))
#define TRY(function, ...) (void)(status == TW_OK && ALWAYS(function, __VA_ARGS__))
#define ENTER() int32_t status = TW_OK; if (!ALWAYS(cuCtxPushCurrent_v2, context)) return status
#define LEAVE() ALWAYS(cuCtxPopCurrent_v2, &(CUcontext){0}); return status

static int32_t create_stream(void) {
    ENTER();
    TRY(cuStreamCreate, &own_stream, CU_STREAM_NON_BLOCKING);
    LEAVE();
}

static int32_t describe(tw_gpu_facts *facts) {
#ifdef _WIN32
    const char *name = "nvcuda.dll";
#else
    const char *name = "libcuda.so.1";
#endif
    void *library = open_library(name);
    if (!library) return FAIL(TW_NO_GPU, "%s cannot be loaded; install NVIDIA's driver", name);
    FUNCTIONS(FIND)
    int32_t status = TW_OK, major = 0, minor = 0;
    TRY(cuInit, 0);
    TRY(cuDeviceGet, &device, 0);
    TRY(cuDeviceGetName, facts->name, sizeof facts->name, device);
    TRY(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    TRY(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    TRY(cuDeviceGetAttribute, &facts->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    TRY(cuDeviceGetAttribute, &facts->max_threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, device);
    TRY(cuDeviceGetAttribute, &facts->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, device);
    TRY(cuDeviceGetAttribute, &facts->kilohertz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE, device);
    TRY(cuDeviceGetAttribute, &compute_mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device);
    facts->is_gpu = 1;
    facts->is_exclusive = compute_mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
    facts->capability = 10 * major + minor;
    return status;
}

static int32_t start(tw_gpu_facts *facts) {
    int32_t status = TW_OK;
    if (compute_mode == CU_COMPUTEMODE_PROHIBITED)
        return FAIL(TW_NO_GPU, "%s has the compute mode 'prohibited'; choose another with CUDA_VISIBLE_DEVICES", facts->name);
    TRY(cuDevicePrimaryCtxRetain, &context, device);
    if (status != TW_OK && facts->is_exclusive)
        snprintf(message + strlen(message), 256, ": the GPU is in exclusive-process mode, and another process may be "
                 "using it; end that, or choose another GPU with CUDA_VISIBLE_DEVICES");
    if (status == TW_OK && (status = create_stream()) != TW_OK) cuDevicePrimaryCtxRelease_v2(device);
    facts->context = context;
    facts->stream = own_stream;
    return status;
}

static int32_t allocate(uint64_t bytes, void **memory) {
    CUdeviceptr address = 0;
    ENTER();
    TRY(cuMemAlloc_v2, &address, bytes);
    *memory = (void *)(uintptr_t)address;
    LEAVE();
}

static int32_t load(const char *source, void **module) {
    char log[1024] = "";
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)(sizeof log - 1)};
    ENTER();
    TRY(cuModuleLoadDataEx, module, source, 2, options, values);
    if (status != TW_OK && log[0]) snprintf(message + strlen(message), sizeof log + 2, ": %s", log);
    LEAVE();
}

/* These can fail only once the context has, which the next call reports. Neither cuModuleUnload nor cuMemFree promises
   to wait for work that is still queued on a caller's stream, and that stream may be gone, so the context is awaited. */
#define DISPOSAL(name, call)                                              \
    static void name(void *thing) {                                       \
        if (cuCtxPushCurrent_v2(context)) return;                         \
        if (atomic_exchange(&used_callers_stream, 0)) cuCtxSynchronize(); \
        call;                                                             \
        cuCtxPopCurrent_v2(&(CUcontext){0});                              \
    }
DISPOSAL(release, cuMemFree_v2((uintptr_t)thing))
DISPOSAL(unload, cuModuleUnload(thing))
DISPOSAL(discard, cuGraphExecDestroy(thing))
DISPOSAL(destroy_stream, cuStreamDestroy_v2(thing))

static void stop(void) {
    destroy_stream(own_stream);
    cuDevicePrimaryCtxRelease_v2(device);
}

static int32_t issue(CUdeviceptr memory, CUfunction function, const tw_command *command, CUstream stream) {
    int32_t status = TW_OK;
    const uint64_t *offsets = command->offsets;
    if (!command->entry) {
        TRY(cuMemcpyDtoDAsync_v2, memory + offsets[0], memory + offsets[1], offsets[2], stream);
        return status;
    }
    CUdeviceptr pointers[command->count];
    void *arguments[command->count];
    for (uint32_t n = 0; n < command->count; n++) {
        pointers[n] = n + 1 == command->count && !offsets[n] ? 0 : memory + offsets[n];
        arguments[n] = &pointers[n];
    }
    const uint32_t *b = command->blocks, *t = command->threads;
    TRY(cuLaunchKernel, function, b[0], b[1], b[2], t[0], t[1], t[2], 0, stream, arguments, NULL);
    return status;
}

/* Functions are looked up first, as a driver that loads lazily may allocate then, which a capture forbids. The capture
   has a stream to itself, so that it takes in no other thread's work. */
static int32_t record(void *memory, void *const *modules, const tw_command *commands, uint32_t count, void **sequence) {
    CUstream stream = NULL;
    CUgraph graph = NULL;
    ENTER();
    CUfunction *functions = calloc(count + 1, sizeof *functions);
    if (!functions) status = FAIL(TW_GPU_FAILED, "out of memory");
    for (uint32_t n = 0; n < count; n++)
        if (commands[n].entry) TRY(cuModuleGetFunction, &functions[n], modules[commands[n].module], commands[n].entry);
    TRY(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    TRY(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    if (status == TW_OK) {
        for (uint32_t n = 0; n < count && status == TW_OK; n++)
            status = issue((uintptr_t)memory, functions[n], &commands[n], stream);
        ALWAYS(cuStreamEndCapture, stream, &graph);
    }
    TRY(cuGraphInstantiateWithFlags, sequence, graph, 0);
    if (graph) ALWAYS(cuGraphDestroy, graph);
    if (stream) ALWAYS(cuStreamDestroy_v2, stream);
    free(functions);
    LEAVE();
}

static int32_t play(void *sequence, void *stream) {
    ENTER();
    if (stream != own_stream) used_callers_stream = 1;
    TRY(cuGraphLaunch, sequence, stream);
    LEAVE();
}

static int32_t time_sequence(void *sequence, double *seconds) {
    CUevent before = NULL, after = NULL;
    float milliseconds = 0;
    ENTER();
    TRY(cuEventCreate, &before, CU_EVENT_DEFAULT);
    TRY(cuEventCreate, &after, CU_EVENT_DEFAULT);
    TRY(cuGraphUpload, sequence, own_stream); /* or a first launch would do it between the events */
    TRY(cuEventRecord, before, own_stream);
    TRY(cuGraphLaunch, sequence, own_stream);
    TRY(cuEventRecord, after, own_stream);
    TRY(cuEventSynchronize, after);
    TRY(cuEventElapsedTime, &milliseconds, before, after);
    if (before) ALWAYS(cuEventDestroy_v2, before);
    if (after) ALWAYS(cuEventDestroy_v2, after);
    *seconds = 1e-3 * milliseconds;
    LEAVE();
}

static int32_t transfer(void *memory, uint64_t offset, void *other, uint64_t bytes, int32_t direction, void *stream) {
    CUdeviceptr place = (uintptr_t)memory + offset;
    ENTER();
    if (stream != own_stream) used_callers_stream = 1;
    if (direction == TW_UPLOAD) TRY(cuMemcpyHtoDAsync_v2, place, other, bytes, stream);
    if (direction == TW_DOWNLOAD) TRY(cuMemcpyDtoHAsync_v2, other, place, bytes, stream);
    if (direction == TW_COPY_IN) TRY(cuMemcpyDtoDAsync_v2, place, (uintptr_t)other, bytes, stream);
    if (direction == TW_COPY_OUT) TRY(cuMemcpyDtoDAsync_v2, (uintptr_t)other, place, bytes, stream);
    LEAVE();
}

static int32_t wait_for(void *stream) {
    ENTER();
    TRY(cuStreamSynchronize, stream);
    LEAVE();
}

const tw_driver *tw_cuda(void) {
    static const tw_driver driver = {describe_driver, open_driver, close_driver, last_error, allocate, release, load,
                                     unload, record, discard, time_sequence, play, transfer, wait_for};
    return &driver;
}

#endif
