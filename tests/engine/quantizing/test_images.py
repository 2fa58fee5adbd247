"""Image files as samples, against pixels that are worked out here."""

import numpy as np
import pytest
from PIL import Image

from tilewright.errors import UserError
from tilewright.importers.shapes import DeclaredInput
from tilewright.quantizing.images import ImageSettings
from tilewright.quantizing.samples import Samples
from tilewright.tensor import DType

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def read(path, dimensions=(1, 6, 8, 3), dtype=DType.FLOAT32, shape=None, **settings):
    inputs, shapes = [DeclaredInput("x", dtype, dimensions)], {"x": shape} if shape else None
    settings = ImageSettings(**{"normalize": "0..255"} | settings)
    return [sample["x"] for sample in Samples(path, inputs, settings, shapes)]


@pytest.fixture
def picture(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "picture.PNG")
    return tmp_path


@pytest.mark.parametrize(
    ("dimensions", "expected"),
    [
        ((1, 6, 8, 3), PIXELS[None]),
        (("batch", 3, 6, 8), PIXELS.transpose(2, 0, 1)[None]),
        ((3, 6, 8), PIXELS.transpose(2, 0, 1)),
        ((6, 8, 3), PIXELS),
        ((1, 6, 8, 4), np.dstack([PIXELS, np.full((6, 8), 255)])[None]),
        *[(x, (PIXELS @ [0.299, 0.587, 0.114]).reshape(x)) for x in [(1, 1, 6, 8), (1, 6, 8, 1), (1, 6, 8), (6, 8)]],
    ],
)
def test_the_layout_follows_from_the_input(picture, dimensions, expected):
    (found,) = read(picture, dimensions)
    assert found.shape == expected.shape and found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=0.51)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"normalize": "-1..1"}, PIXELS / 127.5 - 1),
        ({"normalize": "1..0"}, 1 - PIXELS / 255),
        ({"normalize": "imagenet"}, (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (
            {"normalize": "imagenet", "channels": "bgr"},
            ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[..., ::-1],
        ),
        ({"channels": "BGR", "mean": (104, 117, 123), "std": 2}, (PIXELS[..., ::-1] - np.array([104, 117, 123])) / 2),
        ({"normalize": None, "dtype": DType.UINT8}, PIXELS),
    ],
)
def test_pixels_are_normalised_as_stated(picture, settings, expected):
    np.testing.assert_allclose(read(picture, **settings)[0][0], expected, atol=1e-5)


def test_each_resize_keeps_what_it_should(tmp_path):
    bands = np.tile(np.repeat(np.uint8([10, 200, 90]), 40), (40, 1))
    Image.fromarray(bands).save(tmp_path / "bands.png")
    (stretched,), (cropped,), (boxed,) = (
        read(tmp_path, (12, 12), resize=x) for x in (None, "crop:0.8", "letterbox:114")
    )
    assert (stretched[:, [1, 6, 10]] == [10, 200, 90]).all() and (cropped == 200).all()
    assert (boxed[:4] == 114).all() and (boxed[8:] == 114).all() and (boxed[4:8, [1, 6, 10]] == [10, 200, 90]).all()
    free = ("batch", "num_channels", "height", "width")
    assert read(tmp_path, free, resize="none")[0].shape == (1, 3, 40, 120)
    assert read(tmp_path, free, shape=(1, 3, range(8, 61), range(8, 61)))[0].shape == (1, 3, 20, 60)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned clockwise.
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.JPG", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(read(tmp_path)[0][0], PIXELS, atol=4)


def palette():
    image = Image.new("P", (8, 6), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("cmyk.jpeg", Image.new("CMYK", (8, 6), (255, 0, 255, 0)), (0, 255, 0)),
        ("palette.gif", palette(), (200, 100, 50)),
        ("alpha.png", Image.new("RGBA", (8, 6), (0, 0, 255, 51)), (204, 204, 255)),
        ("grey_alpha.png", Image.new("LA", (8, 6), (9, 255)), (9, 9, 9)),
        ("deep.png", Image.fromarray(np.full((12, 16), 257 * 100, np.uint16)), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((6, 8), 257 * 30, np.uint16)), (30, 30, 30)),
        ("bits.bmp", Image.new("1", (8, 6), 1), (255, 255, 255)),
        ("named_wrongly.jpg", Image.new("RGB", (8, 6), (1, 2, 3)), (1, 2, 3)),
    ],
)
def test_any_mode_gives_the_colour_that_a_viewer_shows(tmp_path, name, image, colour):
    image.save(tmp_path / name, "PNG" if "wrongly" in name else None)
    np.testing.assert_allclose(read(tmp_path, resize="letterbox")[0], np.broadcast_to(colour, (1, 6, 8, 3)), atol=1)


def test_a_fixed_batch_takes_that_many_images(tmp_path):
    for grey in range(5):
        Image.new("L", (8, 6), grey).save(tmp_path / f"{grey}.png")
    assert [list(x[:, 0, 0, 0]) for x in read(tmp_path, (2, 3, 6, 8))] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"normalize": None}, "state what training used, with --normalize"),
        ({"normalize": "0..1", "mean": (123, 117, 104)}, r"give --normalize 0\.\.255"),
        ({"mean": (0.485,), "std": (0.229,)}, r"give --normalize 0\.\.1"),
        ({"mean": (1, 2)}, "one for each of the input's 3 channels"),
        ({"std": (0,)}, "above 0"),
        ({"normalize": "imagenet", "std": (1,)}, "has its own"),
        ({"normalize": "yes"}, "not a normalisation"),
        ({"resize": "crop:2"}, "not a way to resize"),
        ({"dimensions": (1, 784)}, "not that of an image"),
        ({"dimensions": (1, 3, "h", "w")}, "give --shape x=1x3x224x224"),
        ({"dimensions": (1, 3, 9, 9), "resize": "none"}, r"picture\.PNG.*has shape \(1, 3, 6, 8\)"),
        ({"dimensions": (4, 3, 6, 8)}, "takes 4 images at once"),
    ],
)
def test_what_would_give_wrong_ranges_is_refused(picture, given, message):
    with pytest.raises(UserError, match=message):
        read(picture, **given)


@pytest.mark.parametrize("length", [0, 20, 100])
def test_a_broken_image_is_named(picture, length):
    (picture / "torn.png").write_bytes((picture / "picture.PNG").read_bytes()[:length])
    with pytest.raises(UserError, match=r"cannot read the image .*torn\.png"):
        read(picture)


def test_arrays_among_images_need_a_choice(picture):
    np.save(picture / "labels.npy", [1])
    assert len(read(picture)) == 1
    with pytest.raises(UserError, match=r"both images .* and arrays \('labels\.npy'\)"):
        read(picture, normalize=None)
