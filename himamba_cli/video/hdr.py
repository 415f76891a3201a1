"""Static HDR metadata, from FFmpeg's structures to each encoder's own parameters."""

import struct
from collections.abc import Mapping


def hdr_parameters(encoder: str, side_data: Mapping[str, bytes]) -> list[str]:
    parameters = []
    if stored := side_data.get("MASTERING_DISPLAY_METADATA"):
        *ratios, has_primaries, has_luminance = struct.unpack_from("22i", stored)
        if has_primaries and has_luminance:
            *points, darkest, brightest = (a / b for a, b in zip(ratios[::2], ratios[1::2], strict=True))
            if encoder != "libsvtav1":
                points = [round(point * 50_000) for point in points]
                darkest, brightest = round(darkest * 10_000), round(brightest * 10_000)
            display = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({8},{9})".format(*points, brightest, darkest)
            parameters.append(f"{'master' if encoder == 'libx265' else 'mastering'}-display={display}")
    if stored := side_data.get("CONTENT_LIGHT_LEVEL"):
        name = {"libx265": "max-cll", "libsvtav1": "content-light"}.get(encoder, "cll")
        parameters.append("{}={},{}".format(name, *struct.unpack_from("2I", stored)))
    return parameters
