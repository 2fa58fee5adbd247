"""The figures and findings that the studio and the command line both show."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.records.entries import Key
from tilewright.schedule.schedule import Schedule
from tilewright.tensor.workload import Workload


@dataclass(frozen=True, eq=False)
class KernelFigures:
    """One workload. Work and times are those of one call."""

    workload: Workload
    label: str
    """The fused operators, such as "Conv+Relu"."""
    shape: str
    kernels: tuple[str, ...]
    """The names of the kernels that run it."""
    flops: int
    bytes: int
    schedule: Schedule
    """The one that an export would use."""
    rule: str
    pinned: bool
    seconds: float
    measured: bool
    """False while `seconds` is only the analytic model's estimate."""
    first_seconds: float | None
    trials: int
    share: float
    """Of the model's time, all calls together."""
    share_of_peak: float
    share_of_roofline: float
    """The time that the arithmetic or the memory traffic must take, whichever is longer, over `seconds`."""
    finding: str

    @property
    def count(self) -> int:
        return len(self.kernels)

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9


@dataclass(frozen=True, eq=False)
class ModelFigures:
    key: Key
    workloads: Mapping[str, KernelFigures]
    """By hash, in the order of their first calls."""
    peak_flops: float
    peak_bytes_per_second: float
    peaks_measured: bool
    flops: int
    seconds: float
    """The sum over all kernels."""
    measured: bool
