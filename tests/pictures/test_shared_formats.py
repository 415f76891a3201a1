"""Files from the wild, each against what another decoder makes of the input and of the output."""

import numpy as np
import pillow_heif
import pyjpegxl
import pytest
from picture_files import by_ffmpeg, by_pillow, levels_apart, timing
from PIL import Image
from scipy import ndimage

from himamba_cli.pictures.formats import identify_file
from himamba_cli.pictures.pixels import from_array
from himamba_cli.pictures.reading import open_picture, read_pixels
from himamba_cli.pictures.tones import tones_of

pillow_heif.register_heif_opener()
GROUPS = {"apng": 1, "avif": 4, "bmp": 2, "gif": 2, "heic": 2, "jpeg": 14, "jxl": 2, "png": 1, "pngsuite": 36}
GROUPS |= {"tga": 1, "tiff": 7, "webp": 4}


def shown(path):
    if path.suffix == ".jxl":
        array = pyjpegxl.decode_to_numpy(path.read_bytes())[1] / 255
        return [np.dstack([np.broadcast_to(array, (*array.shape[:2], 3)), np.ones(array.shape[:2])])]
    if path.name.startswith(("pngsuite", "tiff-grey16", "bmp", "tga")) and "tbbn0g04" not in path.name:
        return [by_ffmpeg(path)]
    if path.name.startswith("pngsuite-tbbn0g04") and Image.open(path).mode == "L":  # Pillow leaves 4-bit tRNS unscaled
        grey = np.asarray(Image.open(path)) / 255
        return [np.dstack([grey, grey, grey, grey < 1])]
    return by_pillow(path)


def halved(rgba):
    weighted = np.dstack([rgba[..., :3] * rgba[..., 3:], rgba[..., 3]])
    return weighted.reshape(len(rgba) // 2, 2, -1, 2, 4).mean((1, 3))


def doubled(rgba, exponent):
    """Bilinear, as the trivial network is."""
    weighted = np.dstack([rgba[..., :3] ** exponent * rgba[..., 3:], rgba[..., 3]])
    for axis in (0, 1):
        weighted = ndimage.correlate1d(weighted.repeat(2, axis), [0.25, 0.5, 0.25], axis, mode="nearest")
    return straight(weighted) ** [1 / exponent, 1 / exponent, 1 / exponent, 1]


def straight(weighted):
    return np.dstack([weighted[..., :3] / np.maximum(weighted[..., 3:], 1e-6), weighted[..., 3]])


@pytest.mark.parametrize("group", GROUPS)
def test_every_file_comes_out_right(shared, convert, group):
    sources = sorted((shared / "data/formats/pictures").glob(f"{group}-*"))
    assert len(sources) == GROUPS[group]
    for source in sources:
        output = convert(source)
        assert identify_file(output) is identify_file(source)
        before, after = open_picture(source), open_picture(output)
        assert [page.depth for page in after.pages] == [page.depth for page in before.pages], source.name
        assert after.lossless == before.lossless, source.name
        assert after.pages[0].metadata.colour.png == before.pages[0].metadata.colour.png, source.name
        assert read_pixels(output).shape[2] == read_pixels(source).shape[2], source.name
        if source.suffix != ".jxl":
            assert Image.open(output).info.get("icc_profile") == Image.open(source).info.get("icc_profile"), source.name
        if before.pages[0].delays:
            assert timing(output) == timing(source), source.name
            assert after.pages[0].plays == before.pages[0].plays
        limit = 1 if before.lossless and group != "gif" else 2.5
        # Linear light is enlarged as the eye sees it.
        exponent = tones_of([from_array(read_pixels(source))], before.pages[0].metadata.colour).exponent
        for original, result in zip(shown(source), shown(output), strict=True):
            expected = original  # where alpha is on or off, edges are not blurred
            if source.name != "gif-animated.gif":
                expected = straight(halved(doubled(original, exponent)))
            assert levels_apart(straight(halved(result)), expected) < limit, source.name
