import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from stand_ins import trivial_network

from himamba_cli import HimambaError, Upscaler

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def upscale():
    """At scale 1 it changes nothing."""
    return Upscaler(trivial_network((1, 2, 4)), backend="reference")


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3), (2, 5, 7, 3)])
@pytest.mark.parametrize(("dtype", "peak"), [("u1", 255), ("u2", 65535), (">u2", 65535), ("f2", 1), ("f8", 1)])
def test_an_array_keeps_its_layout_type_and_steps(upscale, shape, dtype, peak):
    array = (np.random.default_rng(0).random(shape) * peak).astype(dtype)[::-1]
    array.flags.writeable = False
    result = upscale(array, 1)
    assert result.dtype.name == array.dtype.name and result.flags.c_contiguous
    np.testing.assert_allclose(result, array, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((4, 6), {}, (16, 24)),
        ((2, 4, 6), {"scale": 1.5}, (2, 6, 9)),
        ((2, 4, 4, 6), {"width": 12, "wrap": True}, (2, 4, 8, 12)),
        ((3, 4, 6), {"width": 7, "height": 20}, (3, 20, 7)),
    ],
)
def test_a_tensor_takes_any_size(upscale, shape, options, expected):
    assert upscale(torch.ones(shape, requires_grad=True), **options).shape == expected


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(mode, mode) for mode in ("L", "LA", "RGB", "RGBA", "I;16", "F")]
    + [("1", "L"), ("P", "RGB"), ("PA", "RGBA"), ("RGBa", "RGBA"), ("CMYK", "RGB"), ("YCbCr", "RGB"), ("I", "I;16")]
    + [("I;16N", "I;16")],
)
def test_a_pillow_image_keeps_its_kind(upscale, mode, expected):
    result = upscale(Image.new(mode, (3, 2)), 2)
    assert (result.mode, result.size) == (expected, (6, 4))


def test_a_pillow_image_keeps_transparency_profile_and_print_size(upscale):
    image = Image.new("P", (4, 4))
    image.info = {"transparency": 0, "dpi": (72, 72), "icc_profile": b"profile"}
    result = upscale(image, 2)
    assert result.getextrema()[3] == (0, 0)
    assert result.info == {"dpi": (144, 144), "icc_profile": b"profile"}


def test_a_path_gives_a_path(upscale, tmp_path):
    Image.new("RGB", (3, 2), "teal").save(tmp_path / "a.png")
    assert upscale(str(tmp_path / "a.png"), 2) == tmp_path / "a_x2.png"
    with Image.open(upscale(tmp_path / "a.png", output=tmp_path / "b.tif")) as result:
        assert (result.format, result.size, result.getpixel((0, 0))) == ("TIFF", (12, 8), (0, 128, 128))


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (np.full((4, 4), 255.0), "from 0 to 1"),
        (np.zeros((4, 4), int), "what is white"),
        (np.zeros((4, 4), object), "what is white"),
        (Image.new("I", (4, 4), 100_000), "from 0 to 65535"),
        (np.zeros((3, 8, 8), "u1"), "array of shape"),
        (torch.zeros(8, 8, 3), "tensor of shape"),
        ([1], "cannot upscale a list"),
        ("absent.png", "absent.png"),
    ],
)
def test_what_is_not_a_picture_is_refused(upscale, picture, cause):
    with pytest.raises(HimambaError, match=cause):
        upscale(picture)


def test_the_bulk_methods_refuse_what_they_would_misread(upscale):
    with pytest.raises(HimambaError, match="floats from 0 to 1"):
        next(upscale.frames([torch.zeros(3, 4, 4, dtype=torch.uint8)], (8, 8)))
    with pytest.raises(HimambaError, match="a batch as"):
        upscale.upscale(torch.zeros(3, 4, 4), (8, 8))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_an_array_is_put_together_from_strips(dtype):
    array = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(90, 70, 3), dtype=dtype)
    np.testing.assert_array_equal(Upscaler(trivial_network((1,)), backend="reference", tile=32)(array, 1), array)


def test_the_examples_run(upscale, tmp_path, monkeypatch):
    monkeypatch.setattr("himamba_cli.Upscaler", lambda *_: upscale)
    monkeypatch.chdir(tmp_path)
    for script, *arguments in (["upscale_in_memory.py", "sheet.png"], ["upscale_folder.py", ".", "out", "100"]):
        monkeypatch.setattr("sys.argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script))
    with Image.open("out/sheet.png") as result:
        assert result.size == (100, 50)
