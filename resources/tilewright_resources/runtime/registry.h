#ifndef TW_REGISTRY_H
#define TW_REGISTRY_H

/* Functions by name, in freestanding C99 with no heap. A call that fails leaves its outputs untouched. */

#include <stddef.h>
#include <stdint.h>

#include "status.h"

/* The one signature of registered functions: `count` pointers in, a status out. */
typedef int32_t (*tw_function)(void *const *args, int32_t count);

/* `names` holds the number of functions in two bytes, low byte first, then each name followed by a NUL.
   Both arrays may be constant, and so sit in flash. */
typedef struct {
    const char *names;
    const tw_function *functions;
} tw_registry;

static inline uint16_t tw_registry_count(const tw_registry *registry) {
    return (uint16_t)((uint8_t)registry->names[0] | (unsigned)(uint8_t)registry->names[1] << 8);
}

static inline int32_t tw_registry_find(const tw_registry *registry, const char *name, uint16_t *index) {
    const char *stored = registry->names + 2;
    uint16_t candidate, count = tw_registry_count(registry);
    for (candidate = 0; candidate < count; candidate++) {
        const char *wanted = name;
        for (; *stored && *stored == *wanted; stored++) wanted++;
        if (*stored == *wanted) {
            *index = candidate;
            return TW_OK;
        }
        while (*stored++) {}
    }
    return TW_NAME_NOT_FOUND;
}

static inline int32_t tw_registry_get(const tw_registry *registry, uint16_t index, tw_function *function) {
    if (index >= tw_registry_count(registry)) return TW_NO_SUCH_FUNCTION;
    *function = registry->functions[index];
    return TW_OK;
}

static inline int32_t tw_registry_call(const tw_registry *registry, const char *name, void *const *args,
                                       int32_t count) {
    uint16_t index = 0;
    int32_t status = tw_registry_find(registry, name, &index);
    return status != TW_OK ? status : registry->functions[index](args, count);
}

/* A function among several registries, such as those of two exported libraries. */
typedef struct {
    uint16_t module_index, function_index;
} tw_handle;

/* The function of this name in the first module that has one. */
static inline int32_t tw_modules_find(const tw_registry *const *modules, uint16_t count, const char *name,
                                      tw_handle *handle) {
    uint16_t candidate;
    for (candidate = 0; candidate < count; candidate++) {
        if (tw_registry_find(modules[candidate], name, &handle->function_index) == TW_OK) {
            handle->module_index = candidate;
            return TW_OK;
        }
    }
    return TW_NAME_NOT_FOUND;
}

static inline int32_t tw_modules_get(const tw_registry *const *modules, uint16_t count, tw_handle handle,
                                     tw_function *function) {
    if (handle.module_index >= count) return TW_NO_SUCH_MODULE;
    return tw_registry_get(modules[handle.module_index], handle.function_index, function);
}

/* A registry that grows inside the caller's buffer. Look functions up in its `registry`. */
typedef struct {
    tw_registry registry;
    uint16_t capacity;
    tw_function *functions;
    char *names, *names_end, *buffer_end;
} tw_mutable_registry;

/* Enough bytes for `functions` functions whose names average `name_length` characters, at any alignment. */
#define TW_REGISTRY_BYTES(functions, name_length) \
    ((size_t)(functions) * (sizeof(tw_function) + (name_length) + 1) + sizeof(tw_function) + 1)

static inline int32_t tw_registry_init(tw_mutable_registry *self, void *buffer, size_t bytes, uint16_t capacity) {
    size_t padding = (sizeof(tw_function) - (uintptr_t)buffer % sizeof(tw_function)) % sizeof(tw_function);
    if (bytes < padding + 2 || (bytes - padding - 2) / sizeof(tw_function) < capacity) return TW_BUFFER_TOO_SMALL;
    self->capacity = capacity;
    self->functions = (tw_function *)(void *)((char *)buffer + padding);
    self->names = (char *)(self->functions + capacity);
    self->names[0] = self->names[1] = 0;
    self->names_end = self->names + 2;
    self->buffer_end = (char *)buffer + bytes;
    self->registry.names = self->names;
    self->registry.functions = self->functions;
    return TW_OK;
}

/* Adds a function under a copy of `name`. One that already has the name is replaced only if `replace` is not 0. */
static inline int32_t tw_registry_add(tw_mutable_registry *self, const char *name, tw_function function, int replace) {
    uint16_t index = tw_registry_count(&self->registry);
    size_t length = 0;
    if (tw_registry_find(&self->registry, name, &index) == TW_OK) {
        if (!replace) return TW_NAME_TAKEN;
        self->functions[index] = function;
        return TW_OK;
    }
    while (name[length++]) {}
    if (index == self->capacity || length > (size_t)(self->buffer_end - self->names_end)) return TW_REGISTRY_FULL;
    while (length--) *self->names_end++ = *name++;
    self->functions[index++] = function;
    self->names[0] = (char)(index & 0xff);
    self->names[1] = (char)(index >> 8);
    return TW_OK;
}

#endif
