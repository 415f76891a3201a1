"""Finding bytes that belong to no packet. Demuxers pass over them in silence, and the frames there are lost."""

import re
from typing import BinaryIO

# The group holds the length of what follows the match.
PROGRAM_PACKET = re.compile(b"\0\0\1[\xbb-\xff](..)", re.DOTALL)
TRANSPORT_PACKET = re.compile(b"G.{187}(?=G.{187}G|.{4}G.{191}G|.{16}G.{203}G)()", re.DOTALL)
HOLE = 1500  # bytes; fewer are left over where torn recordings are joined
MOST_READ = 32 << 20
EDGE = 128 * 1024  # bytes at either end of a file that tell whether it is whole

ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
FLV_TAGS = (8, 9, 15, 18)


def packets_in(data: bytes, kind: re.Pattern[bytes]) -> list[tuple[int, int]]:
    """Where each begins and ends."""
    spans, end = [], 0
    while header := kind.search(data, end):
        end = header.end() + int.from_bytes(header[1])
        spans.append((header.start(), end))
    return spans


def has_hole(file: BinaryIO, start: int, end: int, kind: re.Pattern[bytes]) -> bool:
    """Of a stretch of a transport or program stream that begins at a packet."""
    file.seek(start)
    data = file.read(min(end - start, MOST_READ))
    edges = [0, *(edge for span in packets_in(data, kind) for edge in span), len(data)]
    return any(after - before >= HOLE for before, after in zip(edges[::2], edges[1::2], strict=True))


def asf_has_hole(file: BinaryIO) -> bool:
    """Its packets are of one size, and all begin with the same flags for error correction."""
    head = file.read(EDGE)
    at = head.find(ASF_FILE_PROPERTIES)
    if at < 0 or head[at + 88] & 1:  # a live stream states no count
        return False
    first = int.from_bytes(head[16:24], "little") + 50
    number, size = int.from_bytes(head[at + 56 : at + 64], "little"), int.from_bytes(head[at + 92 : at + 96], "little")
    for index in range(number if size else 0):
        file.seek(first + index * size)
        if file.read(3) != b"\x82\0\0":
            return index > 0
    return False


def flv_has_hole(file: BinaryIO) -> bool:
    """Each tag states its length. A recording that reconnected has a file header in its middle."""
    while len(header := file.read(11)) == 11:
        if header.startswith(b"FLV"):
            file.seek(int.from_bytes(header[5:9]) + 4 - 11, 1)
        elif header[0] & 0x1F in FLV_TAGS:
            file.seek(int.from_bytes(header[1:4]) + 4, 1)
        else:
            return True
    return False


def fragments_have_hole(file: BinaryIO) -> bool:
    """Of an MP4, whose demuxer ends where one box does not lead to the next. Only fragments have no index to tell."""
    end, at, fragmented = file.seek(0, 2), 0, False
    while end - at >= HOLE:
        file.seek(at)
        header = file.read(16)
        size = int.from_bytes(header[:4])
        size = {0: end - at, 1: int.from_bytes(header[8:])}.get(size, size)
        if size < 8 or not re.fullmatch(b"[ -~]{4}", header[4:8]):
            return fragmented
        at, fragmented = at + size, fragmented or header[4:8] == b"moof"
    return fragmented and at > end


HAS_HOLE = {"asf": asf_has_hole, "flv": flv_has_hole, "mov": fragments_have_hole}
