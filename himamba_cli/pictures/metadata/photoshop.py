"""Photoshop's image resources, where JPEG and TIFF keep IPTC captions and clipping paths."""

import struct
from collections.abc import Iterator

IPTC = 1028
DESCRIPTIVE = {IPTC, 1034, 1035, 1061}  # then the copyright flag, its address, and IPTC's digest
PATHS = range(2000, 3000)  # measured in fractions of the picture


def resources(block: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each resource's number, its content, and the whole of it."""
    at = 0
    while block[at : at + 4] == b"8BIM" and at + 12 <= len(block):
        start = at + 6 + (block[at + 6] + 2) // 2 * 2 + 4
        length = int.from_bytes(block[start - 4 : start])
        end = start + length + length % 2
        yield (
            int.from_bytes(block[at + 4 : at + 6]),
            block[start : start + length],
            block[at:end].ljust(end - at, b"\0"),
        )
        at = end


def lasting(block: bytes, orientation: int, dropped: set[str]) -> bytes:
    """Without the thumbnail, resolution, guides and slices of the old picture."""
    if orientation != 1 and any(number in PATHS for number, _, _ in resources(block)):
        dropped.add("clipping paths")
    return b"".join(
        whole
        for number, _, whole in resources(block)
        if number in DESCRIPTIVE or (number in PATHS and orientation == 1)
    )


def iptc_of(block: bytes) -> bytes:
    return next((content for number, content, _ in resources(block) if number == IPTC), b"")


def with_iptc(block: bytes, iptc: bytes) -> bytes:
    if not iptc or iptc_of(block):
        return block
    return struct.pack(">4sHHI", b"8BIM", IPTC, 0, len(iptc)) + iptc + bytes(len(iptc) % 2) + block
