#ifndef TW_SIZES_H
#define TW_SIZES_H

/* Arithmetic on sizes that vary. */

#include <stddef.h>

static inline ptrdiff_t tw_size_max(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }

static inline ptrdiff_t tw_size_floor(ptrdiff_t top, ptrdiff_t bottom) {
    return bottom ? top / bottom - (top % bottom != 0 && (top < 0) != (bottom < 0)) : 0;
}

static inline size_t tw_size_within(ptrdiff_t size, ptrdiff_t most) {
    return (size_t)(size < 0 ? 0 : size < most ? size : most);
}

#endif
