"""What the numbers in a picture mean: an ICC profile, H.273 code points (CICP), or PNG's gamma and primaries."""

import struct
from dataclasses import dataclass, field

import numpy as np

SRGB = (1, 13)
IDENTITY, BT601 = 0, 6  # matrices: only lossless files store red, green and blue as they are
HDR_TRANSFERS = (16, 18)  # PQ and HLG
# x and y of white, red, green and blue
PRIMARIES: dict[int, tuple[float, ...]] = {
    1: (0.3127, 0.3290, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060),
    5: (0.3127, 0.3290, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: (0.3127, 0.3290, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    9: (0.3127, 0.3290, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.3140, 0.3510, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    12: (0.3127, 0.3290, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
}
ADOBE_RGB = (0.3127, 0.3290, 0.640, 0.330, 0.210, 0.710, 0.150, 0.060), 563 / 256  # with its gamma
GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # browsers show the other standard-range transfers with sRGB's curve
SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
D50 = np.array([0.9642, 1.0, 0.8249])
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


@dataclass(frozen=True)
class Colour:
    icc: bytes = b""
    cicp: tuple[int, int] | None = None  # primaries, transfer
    png: dict[bytes, bytes] = field(default_factory=dict)  # the chunks on colour, but for the profile
    heif: dict[str, object] = field(default_factory=dict)  # light levels, by pillow-heif's names

    @property
    def hdr(self) -> bool:
        return self.cicp is not None and self.cicp[1] in HDR_TRANSFERS

    def profile(self, grey: bool) -> bytes:
        """The same colours as an ICC profile, for formats that know nothing else. Empty for sRGB."""
        if self.icc:
            return self.icc if self.icc[16:20] == (b"GRAY" if grey else b"RGB ") else b""
        primaries, gamma = PRIMARIES[1], None
        if self.cicp:
            primaries, gamma = PRIMARIES.get(self.cicp[0], primaries), GAMMAS.get(self.cicp[1])
        elif b"sRGB" not in self.png and 0.01 < (encoding := int.from_bytes(self.png.get(b"gAMA", b"")) / 1e5) < 100:
            gamma, primaries = 1 / encoding, primaries_in(self.png.get(b"cHRM", b"")) or primaries
        usual = np.allclose(primaries, PRIMARIES[1], atol=1e-3) and abs((gamma or 2.2) - 2.2) < 0.02
        return b"" if usual or self.hdr else matrix_profile(primaries, gamma, grey)


def primaries_in(chunk: bytes) -> tuple[float, ...]:
    """None unless they span a gamut; browsers pass over such a chunk too."""
    if len(chunk) != 32:
        return ()
    points = np.frombuffer(chunk, ">u4").reshape(4, 2) / 1e5
    return tuple(points.flat) if points.all() and abs(np.linalg.det(points[2:] - points[1])) > 1e-4 else ()


def matrix_profile(primaries: tuple[float, ...], gamma: float | None, grey: bool) -> bytes:
    """A version 4 display profile, with sRGB's curve unless there is a gamma."""
    x, y = np.reshape(primaries, (4, 2)).T
    points = np.stack([x / y, np.ones(4), (1 - x - y) / y])
    white, corners = points[:, 0], points[:, 1:]
    adaptation = np.linalg.inv(BRADFORD) @ np.diag(BRADFORD @ D50 / (BRADFORD @ white)) @ BRADFORD
    to_xyz = adaptation @ (corners * np.linalg.solve(corners, white))

    def numbers(start: bytes, values: object) -> bytes:
        return start + np.round(np.ravel(np.asarray(values)) * 65536).astype(">i4").tobytes()

    def text(words: str) -> bytes:
        return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", 2 * len(words), 28) + words.encode("utf-16-be")

    xyz = b"XYZ \0\0\0\0"
    curve = numbers(struct.pack(">4s4xH2x", b"para", 0 if gamma else 3), gamma or SRGB_CURVE)
    tags = {b"desc": text("As the source"), b"cprt": text("CC0"), b"wtpt": numbers(xyz, D50)}
    tags[b"chad"] = numbers(b"sf32\0\0\0\0", adaptation)
    if grey:
        tags[b"kTRC"] = curve
    else:
        for channel, column in zip((b"r", b"g", b"b"), to_xyz.T, strict=True):
            tags |= {channel + b"XYZ": numbers(xyz, column), channel + b"TRC": curve}
    table, body, start = len(tags).to_bytes(4), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    space = b"GRAY" if grey else b"RGB "
    header = struct.pack(
        ">I4xI4s4s4s3H6x4s28x", start + len(body), 0x04300000, b"mntr", space, b"XYZ ", 2000, 1, 1, b"acsp"
    )
    return numbers(header, D50).ljust(128, b"\0") + table + body
