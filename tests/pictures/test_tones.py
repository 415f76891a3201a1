import numpy as np
import pytest
from picture_files import png_bytes, smooth

from himamba_cli.pictures.metadata.colour import PRIMARIES, Colour, matrix_profile
from himamba_cli.pictures.pixels import from_array
from himamba_cli.pictures.reading import read_pixels
from himamba_cli.pictures.tones import tones_of


@pytest.mark.parametrize("gamma, exponent", [(None, 1), (1.8, 1), (2.6, 1), (1.0, 0.45)])
def test_only_a_curve_far_from_srgbs_is_changed(gamma, exponent):
    colour = Colour(matrix_profile(PRIMARIES[9], gamma, grey=False))
    assert tones_of([from_array(smooth())], colour) == pytest.approx((1, exponent), abs=0.01)


def test_a_damaged_profile_changes_nothing():
    assert tones_of([from_array(smooth())], Colour(bytes(16) + b"RGB " + bytes(200))) == pytest.approx((1, 1), abs=0.01)


@pytest.mark.parametrize("bits, gain", [(16, 1), (15, 1), (12, 16), (10, 64)])
def test_narrow_data_is_stretched_for_the_model_and_comes_back_as_it_was(convert, tmp_path, bits, gain):
    array = smooth(channels=2, dtype=np.uint16)
    array[..., 0] >>= 16 - bits
    assert tones_of([from_array(array)], Colour()).gain == pytest.approx(gain, rel=0.01)
    (tmp_path / "a.png").write_bytes(png_bytes(array, (b"gAMA", (100000).to_bytes(4))))
    assert read_pixels(convert(tmp_path / "a.png")).mean((0, 1)) == pytest.approx(array.mean((0, 1)), rel=0.002)
