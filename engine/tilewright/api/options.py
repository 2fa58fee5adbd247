"""What a user says about a model, and about the machine that it is compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilewright.importers.shapes import Extents
from tilewright.planning.kept import Kept
from tilewright.quantizing.images import ImageSettings
from tilewright.targets import Target
from tilewright.tensor import Shape


@dataclass(frozen=True)
class Source:
    path: Path
    shapes: Mapping[str, Extents] = field(default_factory=dict)
    cut_inputs: tuple[str, ...] = ()
    """Tensors that become the inputs, in place of all that computes them."""
    cut_outputs: tuple[str, ...] = ()
    """Tensors that become the outputs."""
    schedule_rules: Mapping[str, str | None] = field(default_factory=dict)
    """A custom rule's name for each node name, operator type or workload hash."""
    signature: str | None = None
    """Of a TFLite file. None is its first, which takes the others along into a library."""
    listed: tuple[str, ...] = ()
    """The inputs for which several shapes were asked for, of which these are one."""
    typical: Mapping[str, Shape] = field(default_factory=dict)
    """The shapes to tune for, of inputs that have ranges."""
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    """The bound of each size that depends on data, by its node's name. The empty name stands for every other."""
    positions: int | None = None
    """The context, for which the library keeps a decoder's keys and values."""
    states: Mapping[str, str] = field(default_factory=dict)
    """For each output that the library keeps, the input that it is in the next call."""

    @property
    def has_ranges(self) -> bool:
        return any(isinstance(extent, range) for shape in self.shapes.values() for extent in shape)


@dataclass(frozen=True)
class Machine:
    target: Target | str = "host"
    """A profile, its file or a built-in's name."""
    device: str | None = None
    threads: int | None = None
    """None for as many as the target was last tuned with, or else the cores of the device or the target."""
    precision: str | None = None
    rule_files: tuple[Path, ...] = ()
    cc: str | None = None
    """The user's own C compiler, to link with."""


@dataclass(frozen=True)
class Recipe:
    """How a float model is to be quantised."""

    samples: Path | None = None
    images: ImageSettings = field(default_factory=ImageSettings)
    max_error: float | None = None
    layers: Mapping[str, str] = field(default_factory=dict)
    """The type that the user has chosen for each of some layers, by its node's name."""
    weights: int | None = None
    """The bits of a weight, if only the weights are quantised."""
    block_size: int | None = None

    @property
    def in_effect(self) -> "Recipe":
        """Without the choices that belong to the other way of quantising."""
        if self.weights is None:
            return replace(self, block_size=None)
        floats = {name: own for name, own in self.layers.items() if own == "float"}
        return Recipe(layers=floats, weights=self.weights, block_size=self.block_size)


@dataclass(frozen=True)
class Held:
    """What a project holds one of its models to."""

    plans: tuple[Kept, ...] = ()
    """It follows the first that is its own."""
    pins: Mapping[str, str] = field(default_factory=dict)
    """A pool for each of some buffers."""
    since: float = field(default=0.0, compare=False)
    """Only trials after this time can displace a kept schedule."""
