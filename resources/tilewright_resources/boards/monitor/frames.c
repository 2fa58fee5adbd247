#include "frames.h"

#include "port.h"

#ifdef TW_SEMIHOSTING
#include "semihosting.h"
#define line_read semihosting_read
#define line_write semihosting_write
#else
#define line_read tw_port_read
#define line_write tw_port_write
#endif

enum { END = 0xc0, ESCAPE = 0xdb, ESCAPED_END = 0xdc, ESCAPED_ESCAPE = 0xdd, HEADER_BYTES = 8, CRC_BYTES = 4 };

static uint32_t crc_table[256];
static uint8_t incoming[HEADER_BYTES + TW_PAYLOAD_BYTES + CRC_BYTES], outgoing[TW_PAYLOAD_BYTES / 16];
static size_t outgoing_count;

void tw_frames_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
        crc_table[byte] = crc;
    }
}

uint32_t tw_crc(uint32_t crc, const uint8_t *bytes, size_t count) {
    crc = ~crc;
    while (count--) crc = crc >> 8 ^ crc_table[(uint8_t)crc ^ *bytes++];
    return ~crc;
}

int tw_frame_receive(uint32_t *sequence, tw_span *payload) {
    size_t count = 0;
    int damaged = 0, escaping = 0;
    for (;;) {
        uint8_t byte = line_read();
        if (byte == END) {
            if (count || damaged || escaping) break;
        } else if (byte == ESCAPE && !escaping) {
            escaping = 1;
        } else {
            if (escaping) {
                damaged |= byte != ESCAPED_END && byte != ESCAPED_ESCAPE;
                byte = byte == ESCAPED_END ? END : ESCAPE;
                escaping = 0;
            }
            if (count < sizeof incoming) incoming[count++] = byte;
            else damaged = 1;
        }
    }
    if (damaged || escaping || count < HEADER_BYTES + CRC_BYTES) return 0;
    count -= CRC_BYTES;
    if (tw_word(incoming) != count - HEADER_BYTES || tw_word(incoming + count) != tw_crc(0, incoming, count)) return 0;
    *sequence = tw_word(incoming + 4);
    *payload = (tw_span){incoming + HEADER_BYTES, count - HEADER_BYTES};
    return 1;
}

static void flush(void) {
    line_write(outgoing, outgoing_count);
    outgoing_count = 0;
}

static void put(uint8_t byte) {
    if (outgoing_count == sizeof outgoing) flush();
    outgoing[outgoing_count++] = byte;
}

static uint32_t put_escaped(uint32_t crc, const void *start, size_t count) {
    const uint8_t *bytes = start;
    for (size_t n = 0; n < count; n++) {
        if (bytes[n] == END || bytes[n] == ESCAPE) {
            put(ESCAPE);
            put(bytes[n] == END ? ESCAPED_END : ESCAPED_ESCAPE);
        } else {
            put(bytes[n]);
        }
    }
    return tw_crc(crc, bytes, count);
}

void tw_frame_send(uint32_t sequence, const tw_span *parts, size_t part_count) {
    uint32_t header[2] = {0, sequence};
    for (size_t n = 0; n < part_count; n++) header[0] += (uint32_t)parts[n].count;
    outgoing_count = 0; /* a kernel that ran wild may have changed it */
    put(END);
    put(END);
    uint32_t crc = put_escaped(0, header, sizeof header);
    for (size_t n = 0; n < part_count; n++) crc = put_escaped(crc, parts[n].bytes, parts[n].count);
    put_escaped(0, &crc, sizeof crc);
    put(END);
    put(END);
    flush();
}
