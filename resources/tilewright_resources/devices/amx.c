/* A model of AMX, after Intel's manual, for checking kernels on a CPU that lacks it. What would fault there traps. */

#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} configuration;

static _Thread_local configuration shapes;
static _Thread_local uint8_t tiles[8][16][64];

static void require(int holds) {
    if (!holds) __builtin_trap();
}

/* The callers pass bytes, and leave the rest of each register as it was. */
static uint8_t configured(uint32_t argument) {
    uint8_t tile = (uint8_t)argument;
    require(shapes.palette == 1 && tile < 8 && shapes.rows[tile]);
    return tile;
}

EXPORT int64_t tw_amx_syscall(int64_t number, int64_t request, int64_t state) {
    enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return number == ARCH_PRCTL && request == REQUEST_PERMISSION && state == TILE_DATA ? 0 : -1;
}

EXPORT void tw_amx_tilezero(uint32_t tile) { __builtin_memset(tiles[configured(tile)], 0, sizeof *tiles); }

EXPORT void tw_amx_ldtilecfg(const configuration *given) {
    shapes = *given;
    require(shapes.palette == 1 && !shapes.start_row);
    for (int n = 0; n < 14; n++) require(!shapes.reserved[n]);
    for (int n = 0; n < 16; n++) {
        require(shapes.rows[n] <= (n < 8 ? 16 : 0) && shapes.row_bytes[n] <= 64);
        require(!shapes.rows[n] == !shapes.row_bytes[n]);
    }
    __builtin_memset(tiles, 0, sizeof tiles);
}

EXPORT void tw_amx_tilerelease(void) { shapes.palette = 0; }

EXPORT void tw_amx_tileloadd64(uint32_t argument, const uint8_t *start, int64_t stride) {
    uint8_t tile = configured(argument);
    for (int row = 0; row < shapes.rows[tile]; row++)
        __builtin_memcpy(tiles[tile][row], start + row * stride, shapes.row_bytes[tile]);
}

EXPORT void tw_amx_tilestored64(uint32_t argument, uint8_t *start, int64_t stride) {
    uint8_t tile = configured(argument);
    for (int row = 0; row < shapes.rows[tile]; row++)
        __builtin_memcpy(start + row * stride, tiles[tile][row], shapes.row_bytes[tile]);
}

/* Subnormal numbers count as zero. */
static float widened(uint16_t half) {
    union { uint32_t bits; float value; } number = {(uint32_t)(half & 0x7f80 ? half : half & 0x8000) << 16};
    return number.value;
}

#define PRODUCT(name, sum_type, left_type, right_type, value)                                              \
    EXPORT void tw_amx_##name(uint32_t first, uint32_t second, uint32_t third) {                           \
        enum { EACH = 4 / sizeof(left_type) };                                                             \
        uint8_t c = configured(first), a = configured(second), b = configured(third);                      \
        require(c != a && a != b && b != c && shapes.rows[c] == shapes.rows[a]);                           \
        require(shapes.row_bytes[a] == 4 * shapes.rows[b] && shapes.row_bytes[c] == shapes.row_bytes[b]);  \
        sum_type sums[16][16];                                                                             \
        left_type left[16][16][EACH];                                                                      \
        right_type right[16][16][EACH];                                                                    \
        __builtin_memcpy(sums, tiles[c], sizeof sums);                                                     \
        __builtin_memcpy(left, tiles[a], sizeof left);                                                     \
        __builtin_memcpy(right, tiles[b], sizeof right);                                                   \
        for (int m = 0; m < shapes.rows[c]; m++)                                                           \
            for (int k = 0; k < shapes.rows[b]; k++)                                                       \
                for (int n = 0; n < shapes.row_bytes[c] / 4; n++)                                          \
                    for (int s = 0; s < EACH; s++) sums[m][n] += value(left[m][k][s]) * value(right[k][n][s]); \
        __builtin_memcpy(tiles[c], sums, sizeof sums);                                                     \
    }

PRODUCT(tdpbusd, uint32_t, uint8_t, int8_t, (uint32_t))
PRODUCT(tdpbssd, uint32_t, int8_t, int8_t, (uint32_t))
PRODUCT(tdpbuud, uint32_t, uint8_t, uint8_t, (uint32_t))
PRODUCT(tdpbf16ps, float, uint16_t, uint16_t, widened)
