"""Messages on a pipe between the engine and a worker, each led by its length."""

from typing import IO

_LENGTH_BYTES = 8


def write_frame(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_LENGTH_BYTES, "little"))
    pipe.write(message)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    """The next message. Raises EOFError when the other end has gone."""
    return _exactly(pipe, int.from_bytes(_exactly(pipe, _LENGTH_BYTES), "little"))


def _exactly(pipe: IO[bytes], count: int) -> bytes:
    data = pipe.read(count)
    if len(data) < count:
        raise EOFError
    return data
