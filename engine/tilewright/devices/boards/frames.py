"""The host's end of the monitor's frames, which `boards/monitor/frames.h` defines."""

import re
import struct
import zlib
from dataclasses import dataclass

_END, _ESCAPE, _ESCAPED_END, _ESCAPED_ESCAPE = b"\xc0", b"\xdb", b"\xdb\xdc", b"\xdb\xdd"
_BAD_ESCAPE = re.compile(rb"\xdb(?![\xdc\xdd])")
_HEADER, _CRC = struct.Struct("<II"), struct.Struct("<I")

MOST_FRAME_BYTES = 4 << 20
"""Of a frame as it is sent. A line that babbles must not fill the host's memory."""


@dataclass(frozen=True)
class Frame:
    sequence: int
    payload: bytes

    def encoded(self) -> bytes:
        body = _HEADER.pack(len(self.payload), self.sequence) + self.payload
        body += _CRC.pack(zlib.crc32(body))
        return 2 * _END + body.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(_END, _ESCAPED_END) + 2 * _END


class Decoder:
    """Finds frames in bytes that arrive in any pieces."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Frame | None]:
        """The frames that end in these bytes, with None for each damaged one."""
        *ends, rest = data.split(_END)
        frames = []
        for end in ends:
            if escaped := bytes(self._pending) + end:
                frames.append(_decoded(escaped))
            self._pending.clear()
        self._pending += rest
        if len(self._pending) > MOST_FRAME_BYTES:
            self._pending.clear()
            frames.append(None)
        return frames


def _decoded(escaped: bytes) -> Frame | None:
    body = escaped.replace(_ESCAPED_END, _END).replace(_ESCAPED_ESCAPE, _ESCAPE)
    end = len(body) - _CRC.size
    if end < _HEADER.size or _BAD_ESCAPE.search(escaped):
        return None
    length, sequence = _HEADER.unpack_from(body)
    if length != end - _HEADER.size or _CRC.unpack_from(body, end) != (zlib.crc32(body[:end]),):
        return None
    return Frame(sequence, body[_HEADER.size : end])
