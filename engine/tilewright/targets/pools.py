"""The memories that a model's buffers and constants may be placed in."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

PoolKind = Literal["workspace", "constant", "state", "prepared"]
"""A profile has only the first two. The last holds the constants that a library makes at its first call."""


def rounded_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


@dataclass(frozen=True)
class Access:
    """A processor that can reach a pool, given by a target's name, kind or rule key."""

    target: str
    burst_bytes: int | None = None


@dataclass(frozen=True)
class Pool:
    """A workspace pool is read and written; a constant pool is only read. None stands for an unknown figure."""

    name: str
    kind: PoolKind = "workspace"
    limit: int | None = None
    clock_hz: float | None = None
    read_bytes_per_cycle: float | None = None
    write_bytes_per_cycle: float | None = None
    read_latency_cycles: float | None = None
    write_latency_cycles: float | None = None
    access: tuple[Access, ...] = ()
    """Empty when every target can reach the pool."""
    internal: bool = False
    """The library owns the memory, as it always does that of a constant pool. Otherwise the caller supplies it."""
    alignment: int | None = None
    section: str | None = None
    """The linker section of a pool that the library owns."""

    @property
    def is_owned(self) -> bool:
        return self.internal or self.kind == "constant"

    def access_by(self, names: Collection[str]) -> Access | None:
        """How the processor that goes by these names reaches the pool, or None if it cannot."""
        if not self.access:
            return Access("any")
        return next((access for access in self.access if access.target in names), None)
