"""Image files as a model's input: upright, resized, in its channel order and layout, and normalised."""

import math
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tilewright.errors import UserError
from tilewright.extras import how_to_install
from tilewright.importers.shapes import DeclaredInput, extents_text
from tilewright.tensor import Array, DType, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

Dimension = int | range | str
"""A size, the sizes that are allowed, or the name of one that is free."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"]
"""Pillow goes by a file's contents, and would hand some other formats to outside programs."""
NORMALIZATIONS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
}
"""The mean and the deviation of red, green and blue, of pixels from 0 to 1."""
RESIZES = ("stretch", "crop", "letterbox", "none")
CHANNELS = ("rgb", "bgr")


def parse_numbers(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(f"'{text}' is not a list of numbers; give one, or one for each channel, as in 0.5,0.4,0.3")
    return numbers


def parse_resize(text: str) -> str:
    _resizing(text := text.strip().lower())
    return text


def parse_channels(text: str) -> str:
    if text.strip().lower() not in CHANNELS:
        raise ValueError(f"'{text}' is not a channel order; give rgb or bgr. Grey follows from the model's input")
    return text.strip().lower()


def parse_normalize(text: str) -> str:
    _black_and_white(text := text.strip().lower())
    return text


def _resizing(text: str) -> tuple[str, float]:
    """With the share of the image that a crop keeps, or the grey around a letterbox."""
    kind, colon, stated = text.partition(":")
    try:
        number = float(stated) if colon else float(kind == "crop")
    except ValueError:
        number = math.nan
    if not {"crop": 0 < number <= 1, "letterbox": 0 <= number <= 255}.get(kind, kind in RESIZES and not colon):
        raise ValueError(f"'{text}' is not a way to resize; give {', '.join(RESIZES)}, crop:0.875 or letterbox:114")
    return kind, number


def _black_and_white(text: str) -> tuple[float, float]:
    try:
        black, white = (0, 1) if text in NORMALIZATIONS else map(float, text.split(".."))
    except ValueError:
        black = white = 0
    if black == white or not math.isfinite(white - black):
        names = " or ".join(NORMALIZATIONS)
        raise ValueError(f"'{text}' is not a normalisation; give {names}, or black..white as in 0..1, -1..1 or 0..255")
    return black, white


@dataclass(frozen=True)
class ImageSettings:
    """Each is written as its flag takes it. None is not stated."""

    resize: str | None = None
    channels: str | None = None
    normalize: str | None = None
    mean: Sequence[float] | None = None
    """Taken from the normalised pixels, in the model's channel order."""
    std: Sequence[float] | None = None

    @property
    def stated(self) -> list[str]:
        return [f"--{name}" for name, value in vars(self).items() if value is not None]


NOT_STATED = ImageSettings()


class ImageReader:
    """Reads images for one input, whose shape tells the layout."""

    def __init__(self, item: DeclaredInput, dimensions: Sequence[Dimension] | None, settings: ImageSettings) -> None:
        self._item, self._dimensions = item, tuple(dimensions or ())
        self._axes = _axes(item, self._dimensions)
        sizes = dict(zip(self._axes, self._dimensions, strict=True))
        self._channels = count if isinstance(count := sizes.get("C", 1), int) else 3
        batch = sizes.get("N", 1)
        self.batch = max(1, batch if isinstance(batch, int) else batch[0] if isinstance(batch, range) else 1)
        """The images in one sample."""
        self._width, self._height = sizes["W"], sizes["H"]
        try:
            self._resize, self._amount = _resizing(parse_resize(settings.resize or "stretch"))
            self._order = parse_channels(settings.channels or "rgb")
            self._normalize = parse_normalize(settings.normalize or self._raw())
            self._gain, self._offset = self._line(settings)
        except ValueError as error:
            raise UserError(str(error)) from error
        if self._resize != "none" and str in (type(self._width), type(self._height)):
            usual = {"N": self.batch, "C": self._channels, "H": 224, "W": 224}
            example = extents_text([size if isinstance(size, int) else usual[axis] for axis, size in sizes.items()])
            raise UserError(
                f"input '{item.name}' has dynamic shape {item.describe()}, so the images' size is open; "
                f"give --shape {item.name}={example}, or --resize none to keep each one's own"
            )

    @property
    def shape(self) -> Shape | None:
        """Of every sample, if they all have the same."""
        if not (isinstance(self._height, int) and isinstance(self._width, int)):
            return None
        sizes = {"N": self.batch, "C": self._channels, "H": self._height, "W": self._width}
        return tuple(sizes[axis] for axis in self._axes)

    @property
    def summary(self) -> str:
        colours = "grey" if self._channels == 1 else self._order.upper()
        return f"normalised {self._normalize}, {colours}, {self._axes}, resize {self._resize}"

    def sample(self, paths: Sequence[Path]) -> Array:
        pixels = [self._pixels(path) for path in paths]
        if len({x.shape for x in pixels}) > 1:
            raise UserError(f"the images of the batch that starts with '{paths[0]}' differ in size; give one --shape")
        values = np.stack(pixels) * self._gain + self._offset
        values = values.transpose(["NHWC".index(axis) for axis in dict.fromkeys(self._axes + "NC")])
        values = values.reshape(values.shape[: len(self._axes)])
        return np.asarray(np.rint(values) if self._item.dtype.is_integer else values)

    def _raw(self) -> str:
        """Only bytes say what they hold. Any guess for floats would give wrong ranges, and nothing would show it."""
        if self._item.dtype is not DType.UINT8:
            raise ValueError(
                f"a model's file does not say how pixels become its input '{self._item.name}'; state what training "
                "used, with --normalize imagenet, 0..1, -1..1 or 0..255, and any --mean and --std"
            )
        return "0..255"

    def _line(self, settings: ImageSettings) -> tuple[Array, Array]:
        """For each channel, what a pixel from 0 to 255 is multiplied by, and what is then added."""
        (black, white), given = _black_and_white(self._normalize), (settings.mean, settings.std)
        if named := NORMALIZATIONS.get(self._normalize):
            if given != (None, None) or self._channels != 3:
                raise ValueError(
                    f"--normalize {self._normalize} has its own --mean and --std, for three channels; "
                    "give --normalize 0..1 with yours"
                )
            mean, std = (np.array(x[::-1] if self._order == "bgr" else x) for x in named)
        else:
            mean, std = (np.array(usual if x is None else x, float, ndmin=1) for usual, x in enumerate(given))
        for flag, numbers in (("--mean", mean), ("--std", std)):
            if numbers.shape not in ((1,), (self._channels,)) or not np.isfinite(numbers).all():
                raise ValueError(f"{flag} needs one number, or one for each of the input's {self._channels} channels")
        if (std <= 0).any():
            raise ValueError("--std must be above 0")
        span = abs(white - black)
        if abs(mean).max() > 2 * max(abs(black), abs(white)) or (span > 100 and 0 < mean.max() < 1 and std.max() < 1):
            raise ValueError(
                f"--mean {mean[0]:g} is not in the units of --normalize {self._normalize}; "
                f"give --normalize {'0..1' if span > 100 else '0..255'}"
            )
        return ((white - black) / 255 / std).astype(np.float32), ((black - mean) / std).astype(np.float32)

    def _pixels(self, path: Path) -> Array:
        """Height, width and channels, from 0 to 255."""
        image = _opened(path, {1: "L", 3: "RGB", 4: "RGBA"}[self._channels])
        pixels = np.atleast_3d(np.asarray(self._resized(image), np.float32))
        if pixels.shape[2] != self._channels:  # Deep grey
            pixels = np.dstack([pixels, pixels, pixels, np.full_like(pixels, 255)][: self._channels])
        return pixels[..., [2, 1, 0, 3][: self._channels]] if self._order == "bgr" and self._channels > 1 else pixels

    def _resized(self, image: "Image") -> "Image":
        from PIL import Image, ImageOps

        if self._resize == "none":
            return image
        size, smooth = self._size_for(*image.size), Image.Resampling.BILINEAR
        if self._resize == "stretch":
            return image.resize(size, smooth)
        if self._resize == "crop":
            return ImageOps.fit(image, size, smooth, bleed=(1 - self._amount) / 2)
        scale = min(size[0] / image.width, size[1] / image.height)
        inner = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), smooth)
        grey = round(self._amount)
        box = Image.new(image.mode, size, (grey, grey, grey, 255)[: len(image.mode)] if "RGB" in image.mode else grey)
        box.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
        return box

    def _size_for(self, width: int, height: int) -> tuple[int, int]:
        """Within ranges, an image keeps its proportions, and shrinks only as far as it must."""
        across, down = (x if isinstance(x, range) else [int(x)] for x in (self._width, self._height))
        scale = min(1, across[-1] / width, down[-1] / height)
        return min(across, key=lambda n: abs(n - width * scale)), min(down, key=lambda n: abs(n - height * scale))


def _axes(item: DeclaredInput, dimensions: Sequence[Dimension]) -> str:
    """A count of channels that is stated says more than one that is free."""
    layouts = {2: ["HW"], 3: ["CHW", "HWC", "NHW"], 4: ["NCHW", "NHWC"]}.get(len(dimensions), [])

    def fit(axes: str) -> int:
        sizes = dict(zip(axes, dimensions, strict=True))
        if 1 in (sizes["H"], sizes["W"]):
            return 0
        if isinstance(channels := sizes.get("C"), str):
            return (3 if "chan" in channels.lower() or channels.lower() == "c" else 1) * (len(axes) == 4)
        return {None: 2, 3: 5, 1: 4, 4: 3}.get(channels, 0) if not isinstance(channels, range) else 0

    if not any(map(fit, layouts)):
        raise UserError(
            f"input '{item.name}' has shape {item.describe()}, which is not that of an image with 1, 3 or 4 channels; "
            "give its --shape, or give arrays"
        )
    return max(layouts, key=fit)


def _opened(path: Path, mode: str) -> "Image":
    """Upright, as a viewer shows it. Grey of more than 8 bits keeps its depth, as floats from 0 to 255."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as error:
        raise UserError(f"reading images needs Pillow; {how_to_install('quantize')}") from error
    try:
        Image.init()
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):
                white, depth = 1 if image.mode == "F" else 65535, np.asarray(image, np.float32)
                if not (depth.min() >= 0 and depth.max() <= white):
                    raise UserError(f"'{path}' has values outside 0..{white}, so white is unknown; give it as an array")
                return Image.fromarray(depth * np.float32(255 / white))
            if image.has_transparency_data and mode != "RGBA":
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        if path.suffix.lower() in (".heic", ".heif"):
            raise UserError(f"'{path}' is a HEIF image, which Pillow does not read; convert it to JPEG") from error
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or is no image" if unknown else getattr(error, "strerror", None) or error
        raise UserError(f"cannot read the image '{path}': {cause}; mend or remove it") from error
