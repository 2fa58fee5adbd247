"""Reading a text file that a user wrote."""

from pathlib import Path

import webencodings

from tilewright.errors import UserError


def read_text(path: Path) -> str:
    return decoded(path.read_bytes())


def decoded(data: bytes) -> str:
    """As UTF-8, or as the UTF-16 that a byte-order mark declares."""
    try:
        return str(webencodings.decode(data, "utf-8", errors="strict")[0])
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise UserError(
            f"line {line} is not valid {error.encoding.upper()} (byte {error.object[error.start]:#04x}); "
            "save the file as UTF-8"
        ) from error
