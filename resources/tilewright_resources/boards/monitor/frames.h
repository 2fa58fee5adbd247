/* Messages on a noisy line. A frame is, in little-endian order and escaped as in SLIP (RFC 1055):

       END END  length:4  sequence:4  payload:length  crc:4  END END

   The CRC is zlib's, of all that precedes it. No other byte is END, so a receiver finds the next frame at once. */
#ifndef TW_FRAMES_H
#define TW_FRAMES_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    const uint8_t *bytes;
    size_t count;
} tw_span;

/* Call it before the others. */
void tw_frames_init(void);

/* Continues a CRC, which starts at 0. */
uint32_t tw_crc(uint32_t crc, const uint8_t *bytes, size_t count);

/* Waits for a frame, whose payload lasts until the next call. Returns 0 if it was damaged or too long. */
int tw_frame_receive(uint32_t *sequence, tw_span *payload);

/* The payload is the parts, one after another. */
void tw_frame_send(uint32_t sequence, const tw_span *parts, size_t part_count);

static inline uint32_t tw_word(const uint8_t *bytes) {
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

#endif
