"""A memory plan as users see it: where each buffer lies, when, and why."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from tilewright.errors import UserError
from tilewright.targets import Pool, PoolKind

Planner = Literal["greedy", "exact"]

_NAMED_IN_A_MESSAGE = 6
_ENDS_OF_A_NAME = 32


class DoesNotFit(UserError):
    """A pool is too small for what has to go into it."""


@dataclass(frozen=True)
class Moment:
    """One step of the timeline: a kernel or a copy, and the model's nodes that it computes."""

    name: str
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Buffer:
    """A run of bytes that is live over the steps [lower, upper)."""

    name: str
    kind: str
    """"activation", "scratch", "constant" or "state"."""
    pool: str
    offset: int
    bytes: int
    lower: int
    upper: int
    holds: tuple[str, ...] = ()
    """Every value that lies in it: views, parts, and results that were computed in place."""
    read_bytes: int = 0
    written_bytes: int = 0
    pinned: bool = False
    reason: str = ""


@dataclass(frozen=True)
class PoolUsage:
    pool: Pool
    bytes: int
    lower_bound: int
    """No placement of the pool's buffers needs less."""
    peak_step: int
    """The step at which the most bytes are live."""
    stall_seconds: float = 0.0
    """The time that the traffic of its buffers takes."""
    delay_seconds: float = 0.0
    """How much longer that is than in the target's own memory, which a kernel's cost assumes. It may be negative."""
    spill_seconds: float = 0.0
    """How much longer it is than if the faster pools had room."""

    @property
    def optimal(self) -> bool:
        return self.bytes <= self.lower_bound

    @property
    def excess(self) -> int:
        """The bytes beyond the pool's limit."""
        return 0 if self.pool.limit is None else max(0, self.bytes - self.pool.limit)


@dataclass(frozen=True)
class MemoryPlan:
    planner: str
    seconds: float
    """How long planning took."""
    steps: tuple[Moment, ...]
    """Empty for a problem that was given as bare lifetimes."""
    pools: tuple[PoolUsage, ...]
    buffers: tuple[Buffer, ...]
    unused_pins: tuple[str, ...] = ()
    """Pinned names that no buffer has."""

    @property
    def fits(self) -> bool:
        return not any(usage.excess for usage in self.pools)

    @property
    def may_yet_fit(self) -> bool:
        """Whether a pool overflows that other offsets might bring within its limit."""
        return any(usage.excess and usage.lower_bound <= usage.bytes - usage.excess for usage in self.pools)

    def bytes_of(self, kind: PoolKind) -> int:
        return sum(usage.bytes for usage in self.pools if usage.pool.kind == kind)

    def excess_of(self, *kinds: PoolKind) -> int:
        return sum(usage.excess for usage in self.pools if usage.pool.kind in kinds)

    @property
    def stall_seconds(self) -> float:
        return sum(usage.stall_seconds for usage in self.pools)

    @property
    def delay_seconds(self) -> float:
        return sum(usage.delay_seconds for usage in self.pools)

    def spill_of(self, *kinds: PoolKind) -> float:
        return sum(usage.spill_seconds for usage in self.pools if usage.pool.kind in kinds)

    def is_cramped(self, *kinds: PoolKind) -> bool:
        """Whether fewer bytes of these kinds would fit better, or stall less."""
        return bool(self.excess_of(*kinds) or self.spill_of(*kinds))

    @property
    def shortfall(self) -> str | None:
        """What does not fit and why, or None."""
        return "\n".join(self._overflow(usage) for usage in self.pools if usage.excess) or None

    def require_fit(self) -> None:
        if self.shortfall:
            raise DoesNotFit(self.shortfall)

    def at_peak(self, usage: PoolUsage) -> list[Buffer]:
        """The buffers that are live at a pool's peak, largest first."""
        live = (b for b in self.buffers if b.pool == usage.pool.name and b.lower <= usage.peak_step < b.upper)
        return sorted(live, key=lambda buffer: -buffer.bytes)

    def to_json(self) -> dict[str, Any]:
        pools = [
            {
                "name": usage.pool.name,
                "kind": usage.pool.kind,
                "limit": usage.pool.limit,
                "bytes": usage.bytes,
                "lower_bound": usage.lower_bound,
                "above_lower_bound": usage.bytes - usage.lower_bound,
                "peak_step": usage.peak_step,
                "stall_seconds": usage.stall_seconds,
                "delay_seconds": usage.delay_seconds,
            }
            for usage in self.pools
        ]
        return {
            "planner": self.planner,
            "seconds": self.seconds,
            "fits": self.fits,
            "pools": pools,
            "steps": [{"name": step.name, "nodes": list(step.nodes)} for step in self.steps],
            "buffers": [asdict(buffer) | {"holds": list(buffer.holds)} for buffer in self.buffers],
        }

    def _overflow(self, usage: PoolUsage) -> str:
        pool = usage.pool
        assert pool.limit is not None
        buffers = _listed([f"{_quoted(buffer.name)} ({buffer.bytes:,} bytes)" for buffer in self.at_peak(usage)])
        if pool.kind == "constant":
            where = f"It holds {buffers}"
        elif self.steps:
            step = self.steps[usage.peak_step]
            nodes = f" (nodes {_listed([_quoted(node) for node in step.nodes])})" if step.nodes else ""
            where = f"The peak is at {_quoted(step.name)}{nodes}, where it holds {buffers}"
        else:
            where = f"The peak is at time {usage.peak_step}, where it holds {buffers}"
        way_out = "Raise the limit or add a pool" if self.steps else "Raise the capacity"
        if usage.lower_bound <= pool.limit:
            way_out += ", or give the exact planner a larger --budget"
        return (
            f"pool '{pool.name}' is {usage.excess:,} bytes short: the plan needs {usage.bytes:,} and the limit is "
            f"{pool.limit:,} (lower bound {usage.lower_bound:,}). {where}. {way_out}."
        )


def _quoted(name: str) -> str:
    """TFLite's converter joins the names of all that it fuses, to hundreds of characters."""
    long = len(name) > 3 * _ENDS_OF_A_NAME
    return f"'{name[:_ENDS_OF_A_NAME]}…{name[-_ENDS_OF_A_NAME:]}'" if long else f"'{name}'"


def _listed(items: list[str]) -> str:
    more = len(items) - _NAMED_IN_A_MESSAGE
    return ", ".join(items[:_NAMED_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")
