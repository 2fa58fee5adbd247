/* The first OpenCL GPU, or if there is none the first other device. It needs OpenCL 1.2.

   With TW_CHECK_AGAINST_CL_H, the declarations here are compared with Khronos's. */

#include "loading.h"

#ifdef TW_CHECK_AGAINST_CL_H
#include <CL/cl.h>
#else
typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef void *cl_platform_id, *cl_device_id, *cl_context, *cl_command_queue, *cl_mem, *cl_program, *cl_kernel, *cl_event;
#endif

#define CONSTANTS(C)                                                                                               \
    C(CL_DEVICE_TYPE_GPU, 4) C(CL_DEVICE_TYPE_CPU, 2) C(CL_DEVICE_TYPE_ACCELERATOR, 8) C(CL_DEVICE_NAME, 0x102B)   \
    C(CL_DEVICE_MAX_COMPUTE_UNITS, 0x1002) C(CL_DEVICE_MAX_WORK_GROUP_SIZE, 0x1004)                                \
    C(CL_DEVICE_MAX_CLOCK_FREQUENCY, 0x100C) C(CL_DEVICE_LOCAL_MEM_SIZE, 0x1023)                                   \
    C(CL_DEVICE_SINGLE_FP_CONFIG, 0x101B) C(CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 128) C(CL_MEM_READ_WRITE, 1)      \
    C(CL_QUEUE_PROFILING_ENABLE, 2) C(CL_PROGRAM_BUILD_LOG, 0x1183) C(CL_PROFILING_COMMAND_START, 0x1282)          \
    C(CL_PROFILING_COMMAND_END, 0x1283) C(CL_DEVICE_MAX_WORK_ITEM_SIZES, 0x1005)                                   \
    C(CL_DEVICE_MAX_MEM_ALLOC_SIZE, 0x1010)                                                                        \
    C(CL_DEVICE_DOUBLE_FP_CONFIG, 0x1032) C(CL_KERNEL_NUM_ARGS, 0x1191) C(CL_KERNEL_WORK_GROUP_SIZE, 0x11B0)       \
    C(CL_KERNEL_LOCAL_MEM_SIZE, 0x11B2) C(CL_MEM_READ_ONLY, 4) C(CL_MEM_COPY_HOST_PTR, 32)

#define EVENTS cl_uint, const cl_event *, cl_event *
#define FUNCTIONS(F)                                                                                               \
    F(cl_int, clGetPlatformIDs, cl_uint, cl_platform_id *, cl_uint *)                                              \
    F(cl_int, clGetDeviceIDs, cl_platform_id, cl_ulong, cl_uint, cl_device_id *, cl_uint *)                        \
    F(cl_int, clGetDeviceInfo, cl_device_id, cl_uint, size_t, void *, size_t *)                                    \
    F(cl_context, clCreateContext, const intptr_t *, cl_uint, const cl_device_id *,                                \
      void (*)(const char *, const void *, size_t, void *), void *, cl_int *)                                      \
    F(cl_command_queue, clCreateCommandQueue, cl_context, cl_device_id, cl_ulong, cl_int *)                        \
    F(cl_mem, clCreateBuffer, cl_context, cl_ulong, size_t, void *, cl_int *)                                      \
    F(cl_program, clCreateProgramWithSource, cl_context, cl_uint, const char **, const size_t *, cl_int *)         \
    F(cl_int, clBuildProgram, cl_program, cl_uint, const cl_device_id *, const char *, void (*)(cl_program, void *), \
      void *)                                                                                                      \
    F(cl_int, clGetProgramBuildInfo, cl_program, cl_device_id, cl_uint, size_t, void *, size_t *)                  \
    F(cl_kernel, clCreateKernel, cl_program, const char *, cl_int *)                                               \
    F(cl_int, clGetKernelInfo, cl_kernel, cl_uint, size_t, void *, size_t *)                                       \
    F(cl_int, clGetKernelWorkGroupInfo, cl_kernel, cl_device_id, cl_uint, size_t, void *, size_t *)                \
    F(cl_int, clSetKernelArg, cl_kernel, cl_uint, size_t, const void *)                                            \
    F(cl_int, clEnqueueNDRangeKernel, cl_command_queue, cl_kernel, cl_uint, const size_t *, const size_t *,        \
      const size_t *, EVENTS)                                                                                      \
    F(cl_int, clEnqueueWriteBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, const void *, EVENTS)       \
    F(cl_int, clEnqueueReadBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, void *, EVENTS)              \
    F(cl_int, clEnqueueCopyBuffer, cl_command_queue, cl_mem, cl_mem, size_t, size_t, size_t, EVENTS)               \
    F(cl_int, clGetEventProfilingInfo, cl_event, cl_uint, size_t, void *, size_t *)                                \
    F(cl_int, clFinish, cl_command_queue)                                                                          \
    F(cl_int, clReleaseContext, cl_context)                                                                        \
    F(cl_int, clReleaseCommandQueue, cl_command_queue)                                                             \
    F(cl_int, clReleaseEvent, cl_event)                                                                            \
    F(cl_int, clReleaseKernel, cl_kernel)                                                                          \
    F(cl_int, clReleaseProgram, cl_program)                                                                        \
    F(cl_int, clReleaseMemObject, cl_mem)

#ifdef TW_CHECK_AGAINST_CL_H
CONSTANTS(SAME_VALUE)
FUNCTIONS(SAME_TYPE)
#else

enum { CONSTANTS(ENUMERATOR) };
FUNCTIONS(DECLARE)

typedef struct {
    cl_kernel kernel; /* with its arguments set */
    cl_mem offsets;   /* if they are too many to be arguments */
} launch;

typedef struct {
    cl_mem memory;
    const tw_command *commands;
    uint32_t count;
    launch launches[];
} command_list;

static cl_device_id device;
static cl_context context;
static cl_command_queue own_queue;
static const char *build_options;
static cl_ulong most_bytes, most_local_bytes, double_arithmetic;
static size_t most_threads_along[16];

static int32_t outcome(const char *call, cl_int error) {
    return error ? FAIL(TW_GPU_FAILED, "%s returned OpenCL's error %d", call, error) : TW_OK;
}

/* Each makes its call only if all has gone well so far. MAKE is for functions that report through a last argument. */
#define TRY(function, ...) (void)(status == TW_OK && (status = outcome(#function, function(__VA_ARGS__))))
#define MAKE(thing, function, ...)              \
    if (status == TW_OK) {                      \
        cl_int error = 0;                       \
        thing = function(__VA_ARGS__, &error);  \
        status = outcome(#function, error);     \
    }

static int find_device(cl_ulong kinds) {
    cl_platform_id platforms[16];
    cl_uint count = 0;
    if (clGetPlatformIDs(16, platforms, &count)) return 0;
    for (cl_uint n = 0; n < count && n < 16; n++)
        if (!clGetDeviceIDs(platforms[n], kinds, 1, &device, NULL)) return 1;
    return 0;
}

static int32_t find_functions(void *library) {
    FUNCTIONS(FIND)
    return TW_OK;
}

/* An OpenCL that the program already has comes first: its buffers are the caller's, and it may be a checking tool's. */
static int32_t load_driver(void) {
#ifndef _WIN32
    if (find_functions(open_library(NULL)) == TW_OK) return TW_OK;
#endif
#if defined(_WIN32)
    const char *names[] = {"OpenCL.dll"};
#elif defined(__APPLE__)
    const char *names[] = {"/System/Library/Frameworks/OpenCL.framework/OpenCL"};
#else
    const char *names[] = {"libOpenCL.so.1", "libOpenCL.so"};
#endif
    void *library = NULL;
    for (size_t n = 0; !library && n < sizeof names / sizeof *names; n++) library = open_library(names[n]);
    if (!library) return FAIL(TW_NO_GPU, "%s cannot be loaded; install your GPU's OpenCL driver", names[0]);
    return find_functions(library);
}

static int32_t describe(tw_gpu_facts *facts) {
    if (load_driver() != TW_OK) return TW_NO_GPU;
    facts->is_gpu = find_device(CL_DEVICE_TYPE_GPU);
    if (!facts->is_gpu && !find_device(CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_ACCELERATOR))
        return FAIL(TW_NO_GPU, "OpenCL lists no device; install your GPU's OpenCL driver");
    int32_t status = TW_OK;
    cl_uint units = 0, megahertz = 0;
    cl_ulong arithmetic = 0;
    size_t threads = 0;
    TRY(clGetDeviceInfo, device, CL_DEVICE_NAME, sizeof facts->name, facts->name, NULL);
    TRY(clGetDeviceInfo, device, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units, NULL);
    TRY(clGetDeviceInfo, device, CL_DEVICE_MAX_CLOCK_FREQUENCY, sizeof megahertz, &megahertz, NULL);
    TRY(clGetDeviceInfo, device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof threads, &threads, NULL);
    TRY(clGetDeviceInfo, device, CL_DEVICE_LOCAL_MEM_SIZE, sizeof most_local_bytes, &most_local_bytes, NULL);
    TRY(clGetDeviceInfo, device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof arithmetic, &arithmetic, NULL);
    TRY(clGetDeviceInfo, device, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof most_bytes, &most_bytes, NULL);
    TRY(clGetDeviceInfo, device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof most_threads_along, most_threads_along, NULL);
    /* Some drivers without float64 refuse the question. */
    if (clGetDeviceInfo(device, CL_DEVICE_DOUBLE_FP_CONFIG, sizeof double_arithmetic, &double_arithmetic, NULL))
        double_arithmetic = 0;
    for (int d = 0; d < 2; d++) threads = most_threads_along[d] < threads ? most_threads_along[d] : threads;
    build_options = arithmetic & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
    facts->multiprocessors = (int32_t)units;
    facts->max_threads = (int32_t)threads;
    facts->shared_bytes = most_local_bytes < INT32_MAX ? (int32_t)most_local_bytes : INT32_MAX;
    facts->kilohertz = (int32_t)(1000 * megahertz);
    return status;
}

static int32_t start(tw_gpu_facts *facts) {
    int32_t status = TW_OK;
    MAKE(context, clCreateContext, NULL, 1, &device, NULL, NULL)
    if (status != TW_OK) return status;
    MAKE(own_queue, clCreateCommandQueue, context, device, CL_QUEUE_PROFILING_ENABLE)
    if (status != TW_OK) clReleaseContext(context);
    facts->context = context;
    facts->stream = own_queue;
    return status;
}

static void stop(void) {
    clReleaseCommandQueue(own_queue);
    clReleaseContext(context);
}

static int32_t allocate(uint64_t bytes, void **memory) {
    int32_t status = TW_OK;
    if (bytes > most_bytes)
        return FAIL(TW_BEYOND_GPU, "weights and tensors take %llu bytes in one buffer, and the device allows %llu; "
                    "use smaller shapes, or cut the graph", (unsigned long long)bytes, (unsigned long long)most_bytes);
    MAKE(*memory, clCreateBuffer, context, CL_MEM_READ_WRITE, bytes, NULL)
    return status;
}

static void release(void *memory) { clReleaseMemObject(memory); }

static void unload(void *module) { clReleaseProgram(module); }

static void append_build_log(cl_program program) {
    size_t size = 0, used = strlen(message);
    char *log = clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size) ? NULL : calloc(size + 1, 1);
    if (log && !clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, size, log, NULL))
        snprintf(message + used, sizeof message - used, ": %s", log);
    free(log);
}

static int32_t load(const char *source, void **module) {
    int32_t status = TW_OK;
    cl_program program = NULL;
    if (!double_arithmetic && strstr(source, "cl_khr_fp64"))
        return FAIL(TW_BEYOND_GPU, "the model computes in float64, and the device has no cl_khr_fp64; convert it to float32");
    MAKE(program, clCreateProgramWithSource, context, 1, &source, NULL)
    TRY(clBuildProgram, program, 1, &device, build_options, NULL, NULL);
    if (status != TW_OK && program) append_build_log(program), unload(program);
    *module = status == TW_OK ? program : NULL;
    return status;
}

static void discard(void *sequence) {
    command_list *list = sequence;
    for (launch *each = list->launches; each < list->launches + list->count; each++) {
        if (each->kernel) clReleaseKernel(each->kernel);
        if (each->offsets) clReleaseMemObject(each->offsets);
    }
    free(list);
}

/* A kernel that needs many registers may be allowed fewer threads than the device is. */
static int32_t check_fit(cl_kernel kernel, const uint32_t *threads) {
    int32_t status = TW_OK;
    size_t most = 0, count = (size_t)threads[0] * threads[1] * threads[2];
    cl_ulong local_bytes = 0;
    TRY(clGetKernelWorkGroupInfo, kernel, device, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most, NULL);
    TRY(clGetKernelWorkGroupInfo, kernel, device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL);
    if (status != TW_OK) return status;
    for (int d = 0; d < 3; d++)
        if (threads[d] > most_threads_along[d] && most_threads_along[d] < most) most = most_threads_along[d];
    if (count > most)
        return FAIL(TW_BEYOND_GPU, "a kernel has work-groups of %zu threads, and the device allows it %zu; export on "
                    "this computer, or with that as gpu.max_threads in the target's profile", count, most);
    if (local_bytes > most_local_bytes)
        return FAIL(TW_BEYOND_GPU, "a kernel needs %llu bytes of local memory, and the device has %llu; export on this "
                    "computer, or with that as gpu.shared_bytes in the target's profile",
                    (unsigned long long)local_bytes, (unsigned long long)most_local_bytes);
    return TW_OK;
}

static int32_t set_arguments(launch *self, cl_mem memory, const tw_command *command) {
    int32_t status = TW_OK;
    cl_uint count = 0;
    TRY(clGetKernelInfo, self->kernel, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL);
    TRY(clSetKernelArg, self->kernel, 0, sizeof memory, &memory);
    if (count > command->count) {
        for (uint32_t n = 0; n < command->count; n++)
            TRY(clSetKernelArg, self->kernel, n + 1, sizeof(cl_ulong), &command->offsets[n]);
        return status;
    }
    MAKE(self->offsets, clCreateBuffer, context, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR,
         command->count * sizeof(cl_ulong), (void *)command->offsets)
    TRY(clSetKernelArg, self->kernel, 1, sizeof self->offsets, &self->offsets);
    return status;
}

static int32_t record(void *memory, void *const *modules, const tw_command *commands, uint32_t count, void **sequence) {
    int32_t status = TW_OK;
    command_list *list = calloc(1, sizeof *list + count * sizeof *list->launches);
    if (!list) return FAIL(TW_GPU_FAILED, "out of memory");
    list->memory = memory;
    list->commands = commands;
    list->count = count;
    for (uint32_t n = 0; n < count; n++) {
        if (!commands[n].entry) continue;
        MAKE(list->launches[n].kernel, clCreateKernel, modules[commands[n].module], commands[n].entry)
        if (status == TW_OK) status = check_fit(list->launches[n].kernel, commands[n].threads);
        if (status == TW_OK) status = set_arguments(&list->launches[n], memory, &commands[n]);
    }
    if (status != TW_OK) discard(list);
    *sequence = status == TW_OK ? list : NULL;
    return status;
}

static int32_t issue(const command_list *list, uint32_t n, cl_command_queue queue, cl_event *event) {
    int32_t status = TW_OK;
    const tw_command *command = &list->commands[n];
    const uint64_t *offsets = command->offsets;
    size_t all[3], group[3];
    for (int d = 0; d < 3; d++) all[d] = command->blocks[d] * (group[d] = command->threads[d]);
    if (command->entry) TRY(clEnqueueNDRangeKernel, queue, list->launches[n].kernel, 3, NULL, all, group, 0, NULL, event);
    else TRY(clEnqueueCopyBuffer, queue, list->memory, list->memory, offsets[1], offsets[0], offsets[2], 0, NULL, event);
    return status;
}

static int32_t play(void *sequence, void *queue) {
    int32_t status = TW_OK;
    for (uint32_t n = 0; n < ((command_list *)sequence)->count && status == TW_OK; n++)
        status = issue(sequence, n, queue ? queue : own_queue, NULL);
    return status;
}

static int32_t wait_for(void *queue) { return outcome("clFinish", clFinish(queue ? queue : own_queue)); }

static int32_t time_sequence(void *sequence, double *seconds) {
    int32_t status = TW_OK;
    uint32_t count = ((command_list *)sequence)->count;
    cl_event first = NULL, last = NULL;
    cl_ulong began = 0, ended = 0;
    for (uint32_t n = 0; n < count && status == TW_OK; n++)
        status = issue(sequence, n, own_queue, n == 0 ? &first : n + 1 == count ? &last : NULL);
    TRY(clFinish, own_queue);
    if (first) TRY(clGetEventProfilingInfo, first, CL_PROFILING_COMMAND_START, sizeof began, &began, NULL);
    if (first) TRY(clGetEventProfilingInfo, last ? last : first, CL_PROFILING_COMMAND_END, sizeof ended, &ended, NULL);
    if (first) clReleaseEvent(first);
    if (last) clReleaseEvent(last);
    *seconds = 1e-9 * (double)(ended - began);
    return status;
}

static int32_t transfer(void *memory, uint64_t offset, void *other, uint64_t bytes, int32_t direction, void *queue) {
    int32_t status = TW_OK;
    if (!queue) queue = own_queue;
    if (direction == TW_UPLOAD) TRY(clEnqueueWriteBuffer, queue, memory, 0, offset, bytes, other, 0, NULL, NULL);
    if (direction == TW_DOWNLOAD) TRY(clEnqueueReadBuffer, queue, memory, 0, offset, bytes, other, 0, NULL, NULL);
    if (direction == TW_COPY_IN) TRY(clEnqueueCopyBuffer, queue, other, memory, 0, offset, bytes, 0, NULL, NULL);
    if (direction == TW_COPY_OUT) TRY(clEnqueueCopyBuffer, queue, memory, other, offset, 0, bytes, 0, NULL, NULL);
    return status;
}

const tw_driver *tw_opencl(void) {
    static const tw_driver driver = {describe_driver, open_driver, close_driver, last_error, allocate, release, load,
                                     unload, record, discard, time_sequence, play, transfer, wait_for};
    return &driver;
}

#endif
