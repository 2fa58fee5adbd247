"""The options that say what a library holds, each stated once: as a flag, and as the key of that name in a project.

A new option is a line in `FLAGS`, and the field that it names in `Source`, `Machine` or `Recipe`.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tilewright.build.platforms import PLATFORMS, platform_named
from tilewright.quantizing.images import parse_channels, parse_normalize, parse_numbers, parse_resize

Settings = Mapping[str, Any]
"""The options that were given, by field."""

PACKAGES = {name: title for name, (title, _) in PLATFORMS.items()}
LAYER_TYPES = ("int8", "int16", "float")
BITS, BLOCKS, USUAL_BLOCK = (4, 8), (16, 32, 64, 128, 256), 32

_EXTENT = re.compile(r"\s*(\d{1,18})\s*(?:\.\.\s*(\d{1,18})\s*)?")


def seconds(text: str | float) -> float:
    """A number of seconds, or of minutes or hours as 3m or 8h."""
    found = re.fullmatch(r"(.*?)\s*([smh]?)", str(text).strip().lower())
    try:
        value = float(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[found[2]] if found else math.nan
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"'{text}' is not a time above 0; write seconds as 60 or 0.5, or use 3m or 8h")
    return value


def count(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 19 and int(text)):
        raise ValueError(f"{text} is not a whole number above 0")
    return int(text)


def share(text: str | float) -> float:
    """As 0.02 or 2%."""
    stated = str(text).strip()
    try:
        value = float(stated.removesuffix("%")) / (100 if stated.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"'{text}' is not a share from 0 up; write it as 0.02 or 2%")
    return value


def layer_type(text: str) -> str:
    if text.strip().lower() not in LAYER_TYPES:
        raise ValueError(f"'{text}' is not a type for a layer; give {', '.join(LAYER_TYPES)}")
    return text.strip().lower()


def weight_bits(text: str | int) -> int:
    if str(text).strip() not in map(str, BITS):
        raise ValueError(f"weights cannot be written in {text} bits; choose 4 or 8")
    return int(text)


def block_size(text: str | int) -> int:
    if str(text).strip() not in map(str, BLOCKS):
        raise ValueError(f"a block cannot hold {text} weights; choose one of {', '.join(map(str, BLOCKS))}")
    return int(text)


def numbers_text(numbers: Sequence[float]) -> str:
    return ",".join(str(number).removesuffix(".0") for number in numbers)


def parse_shapes(listed: str) -> list[tuple[int | range, ...]]:
    sizes = [[_EXTENT.fullmatch(size) for size in re.split("[xX×]", shape)] for shape in listed.split(",")]
    if not all(map(all, sizes)):
        raise ValueError(f"'{listed}' is not a shape; join whole numbers or ranges with x, as in 1x128 or 1..8x1..512")
    return [tuple(_extent(size) for size in shape if size) for shape in sizes]


def _extent(found: re.Match[str]) -> int | range:
    least, most = int(found[1]), int(found[2] or found[1])
    if most < least:
        raise ValueError(f"the range {least}..{most} is empty; give the least size first")
    return least if least == most else range(least, most + 1)


def parse_shape(text: str) -> tuple[int, ...]:
    first, *others = parse_shapes(text)
    if others or any(isinstance(size, range) for size in first):
        raise ValueError(f"'{text}' is not one shape; give a whole number for each dimension, as in 1x40")
    return tuple(size for size in first if isinstance(size, int))


def shape_text(shape: Sequence[int | range]) -> str:
    return "x".join(f"{size[0]}..{size[-1]}" if isinstance(size, range) else str(size) for size in shape)


def shapes_text(shapes: Sequence[Sequence[int | range]]) -> str:
    return ",".join(map(shape_text, shapes))


@dataclass(frozen=True)
class Flag:
    key: str
    field: str
    metavar: str
    help: str
    of: Literal["model", "machine", "library", "quantizing"]
    form: Literal["one", "list", "pairs"] = "one"
    """A list or pairs come from repeating the flag."""
    parse: Callable[[str], Any] = str
    """Of one value. It raises ValueError."""
    show: Callable[[Any], str] = str

    @property
    def may_be_nameless(self) -> bool:
        """Whether a pair may be a value alone, which then has the empty name."""
        return self.metavar.startswith("[")

    def value_of(self, texts: Sequence[str]) -> Any:
        """From the text after each use of the flag."""
        if self.form == "pairs":
            return {name: self.parse(text) for name, text in self._pairs(texts).items()}
        return tuple(map(self.parse, texts)) if self.form == "list" else self.parse(texts[-1])

    def texts_of(self, value: Any) -> list[str]:
        if self.form == "pairs":
            return [f"{name}=" * bool(name) + self.show(own) for name, own in value.items()]
        return list(map(self.show, value)) if self.form == "list" else [self.show(value)]

    def _pairs(self, texts: Iterable[str]) -> dict[str, str]:
        """`NAME=VALUE`, where the name may hold anything."""
        found: dict[str, str] = {}
        for text in texts:
            name, _, value = (part.strip() for part in text.rpartition("="))
            if not value or not (name or (self.may_be_nameless and "=" not in text)):
                raise ValueError(f"'{text}' must have the form {self.metavar}")
            if found.setdefault(name, value) != value:
                raise ValueError(f"'{name or self.key}' is given twice, as {found[name]} and as {value}; give it once")
        return found


def _quantizing(key: str, metavar: str, help: str, parse: Callable[[str], Any]) -> Flag:
    show = numbers_text if parse is parse_numbers else str
    return Flag(key, key.replace("-", "_"), metavar, help, "quantizing", parse=parse, show=show)


_ALL = (
    Flag("name", "name", "NAME", "The library's name. [default: the first model's]", "library"),
    Flag("target", "target", "NAME|FILE.toml", "What to compile for. [default: host]", "machine"),
    Flag("device", "device", "NAME", "Where trials run; see `tilewright devices`.", "machine"),
    Flag("threads", "threads", "N", "Threads for one inference.", "machine", parse=count),
    Flag("precision", "precision", "NAME", "float32, or a narrower type that the target has.", "machine"),
    Flag("rules", "rule_files", "FILE.py", "Run a file that registers schedule rules.", "machine", "list", Path),
    Flag("cc", "cc", "COMMAND", "Link with this C compiler, not the bundled one.", "machine"),
    Flag("output", "folder", "DIR", "The library's folder.", "library", parse=Path),
    Flag("package", "package", "KIND", f"Also a package: {', '.join(PLATFORMS)}.", "library", parse=platform_named),
    Flag("budget", "budget", "SECONDS", "Tune for this long first.", "library", parse=seconds),
    Flag("db", "db", "FILE", "The records database, if not the user's own.", "library", parse=Path),
    Flag("shape", "shapes", "INPUT=1x128", "Sizes or ranges of an input.", "model", "pairs", parse_shapes, shapes_text),
    Flag("typical", "typical", "INPUT=1x40", "The shape to tune for.", "model", "pairs", parse_shape, shape_text),
    Flag("max-size", "max_sizes", "[NODE=]N", "The bound of a size that depends on data.", "model", "pairs", count),
    Flag("context", "positions", "N", "Keep a decoder's keys and values, for N positions.", "model", parse=count),
    Flag("state", "states", "OUTPUT=INPUT", "Keep an output as the next call's input.", "model", "pairs"),
    Flag("cut-input", "cut_inputs", "TENSOR", "Start the graph at this tensor.", "model", "list"),
    Flag("cut-output", "cut_outputs", "TENSOR", "End the graph at this tensor.", "model", "list"),
    Flag("signature", "signatures", "KEY", "Take only this signature of a TFLite file.", "model", "list"),
    Flag("schedule-rule", "schedule_rules", "KERNEL[:STAGE]=NAME", "Ask for a custom rule.", "model", "pairs"),
    Flag("pin", "pins", "BUFFER=POOL", "Keep a buffer, or all inputs or outputs, in a pool.", "model", "pairs"),
    _quantizing("samples", "SAMPLES", "An .npz file, or a folder of .npz, .npy or image files.", Path),
    _quantizing("resize", "HOW", "Of images: stretch, crop, letterbox or none. [default: stretch]", parse_resize),
    _quantizing("channels", "rgb|bgr", "The model's order of colours. [default: rgb]", parse_channels),
    _quantizing("normalize", "HOW", "What pixels become: imagenet, clip, 0..1, -1..1, 0..255.", parse_normalize),
    _quantizing("mean", "A,B,C", "Then take this from each channel.", parse_numbers),
    _quantizing("std", "A,B,C", "Then divide each channel by this.", parse_numbers),
    _quantizing("max-error", "E", "The error that quantising may add, as 0.02 or 2%.", share),
    Flag("layer", "layers", "NODE=TYPE", "Hold a layer to int8, int16 or float.", "quantizing", "pairs", layer_type),
    _quantizing("weights", "4|8", "Quantise only the weights, to so many bits, with no samples.", weight_bits),
    _quantizing("block-size", "N", f"The weights that share a scale. [default: {USUAL_BLOCK}]", block_size),
)
FLAGS = {flag.key: flag for flag in _ALL}
OF_IMAGES = ("resize", "channels", "normalize", "mean", "std")
SEARCH_ONLY = ("rules", "schedule-rule", "budget")
"""They steer a search, and change nothing in an export."""


def arguments(settings: Settings, without: Sequence[str] = ()) -> list[str]:
    """The words of a command line that give these settings."""
    given = [flag for flag in _ALL if settings.get(flag.field) is not None and flag.key not in without]
    uses = [(f"--{flag.key}", text) for flag in given for text in flag.texts_of(settings[flag.field])]
    return [word for use in uses for word in use]
