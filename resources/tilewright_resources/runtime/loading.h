/* Loading a driver at run time, and saying why a call of it failed. For cuda.c and opencl.c. */
#ifndef TW_LOADING_H
#define TW_LOADING_H

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "system.h"

#ifdef _WIN32
#define open_library(name) ((void *)LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) /* not the working folder */
#define find_function(library, name) ((void *)GetProcAddress((HMODULE)(library), name))
#else
#include <dlfcn.h>
#define open_library(name) dlopen(name, RTLD_NOW | RTLD_LOCAL)
#define find_function dlsym
#endif

static char message[2048];

static const char *last_error(void) { return message; }

#define FAIL(status, ...) (snprintf(message, sizeof message, __VA_ARGS__), status)

/* A driver's functions are listed as F(RESULT, NAME, PARAMETERS...). These make pointers of them, and fill those. */
#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
#define FIND(result, name, ...)                            \
    if (!(*(void **)&name = find_function(library, #name))) \
        return FAIL(TW_NO_GPU, "the driver is too old to have %s; update it", #name);

/* Its constants are listed as C(NAME, VALUE). Tests hold both lists against the vendor's header. */
#define ENUMERATOR(name, value) name = value,
#define SAME_VALUE(name, value) _Static_assert(name == value, #name);
#define SAME_TYPE(result, name, ...) _Static_assert(_Generic(&name, result(*)(__VA_ARGS__): 1, default: 0), #name);

static int32_t describe(tw_gpu_facts *facts);
static int32_t start(tw_gpu_facts *facts);
static void stop(void);

static atomic_flag changing = ATOMIC_FLAG_INIT;
static int users;
static tw_gpu_facts facts_found;

static int32_t describe_driver(tw_gpu_facts *wanted) {
    while (atomic_flag_test_and_set(&changing)) thread_yield();
    int found = users || describe(&facts_found) == TW_OK;
    *wanted = facts_found;
    atomic_flag_clear(&changing);
    return found ? TW_OK : TW_NO_GPU;
}

static int32_t open_driver(tw_gpu_facts *wanted) {
    while (atomic_flag_test_and_set(&changing)) thread_yield();
    int opened = users || (describe(&facts_found) == TW_OK && start(&facts_found) == TW_OK);
    users += opened;
    *wanted = facts_found;
    atomic_flag_clear(&changing);
    return opened ? TW_OK : TW_NO_GPU;
}

static void close_driver(void) {
    while (atomic_flag_test_and_set(&changing)) thread_yield();
    if (--users == 0) stop();
    atomic_flag_clear(&changing);
}

#endif
