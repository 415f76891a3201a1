"""The model learned on pictures that fill their range, with about sRGB's curve. Others are shown to it that way.

Fed as they are, linear light and 12-bit data in a 16-bit file come out several decibels worse.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyvips

from himamba_cli.pictures import pixels
from himamba_cli.pictures.metadata.colour import Colour

PROBE = 0.2


class Tones(NamedTuple):
    """The model sees (colour * gain) ** exponent."""

    gain: float = 1
    exponent: float = 1


def tones_of(frames: list[pyvips.Image], colour: Colour) -> Tones:
    grey = frames[0].bands < 3
    profile = b"" if colour.hdr else colour.profile(grey)
    return Tones(gain_of(frames), exponent_of(profile, grey) if profile else 1)


def gain_of(frames: list[pyvips.Image]) -> float:
    """For data that leaves the top two bits or more unused."""
    if frames[0].format != "ushort":
        return 1
    brightest = max((frame[:-1] if pixels.has_alpha(frame) else frame).max() for frame in frames)
    bits = max(int(brightest).bit_length(), 8)
    return 65535 / (2**bits - 1) if bits <= 14 else 1


@lru_cache(16)
def exponent_of(profile: bytes, grey: bool) -> float:
    """From where the profile puts one dark grey. Curves near sRGB's, as gamma 1.8 is, are left alone."""
    probe = pixels.from_array(np.full((1, 1, 1 if grey else 3), round(PROBE * 65535), np.uint16))
    try:
        shown = pixels.to_srgb(probe, profile).avg() / 65535
    except pyvips.Error:
        return 1
    exponent = math.log(shown) / math.log(PROBE) if 0.001 < shown < 0.95 else 1
    return 1 if 0.7 < exponent < 1.4 else exponent
