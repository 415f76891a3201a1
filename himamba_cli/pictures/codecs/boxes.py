"""The nested boxes that HEIC, AVIF and JPEG XL files are made of."""

import struct
from collections.abc import Iterator

from himamba_cli.pictures.metadata import attachments
from himamba_cli.pictures.picture import Data

PROPERTIES = "meta/iprp/ipco"
BEFORE_CHILDREN = {b"meta": 4, b"iinf": 6}
Whole = Data | bytearray


def boxes(data: Whole, at: int, end: int) -> Iterator[tuple[bytes, slice]]:
    """Each box's type, and where its content is."""
    while at + 8 <= end:
        size, kind = struct.unpack_from(">I4s", data, at)
        start = at + 8
        if size == 1:
            size, start = struct.unpack_from(">Q", data, start)[0], start + 8
        at = max(at + size, start) if size else end
        yield kind, slice(start, at)


def find(data: Whole, path: str) -> list[slice]:
    """The contents of every box on a path such as `moov/trak/tkhd`."""
    places, skip = [slice(0, len(data))], 0
    for name in path.encode().split(b"/"):
        inside = (found for place in places for found in boxes(data, place.start + skip, min(place.stop, len(data))))
        places, skip = [place for kind, place in inside if kind == name], BEFORE_CHILDREN.get(name, 0)
    return places


def box(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", len(content) + 8, kind) + content


def check_whole(data: Data) -> None:
    if any(place.stop > len(data) for place in find(data, "mdat")):
        raise EOFError


def attached(data: Data) -> set[str]:
    """What a HEIC or AVIF file holds besides pictures and their alpha."""
    names = {attachments.MOTION_CLIP} if find(data, "mpvd") else set()
    if any(b"tmap" in data[place][:14] for place in find(data, "meta/iinf/infe")):
        names.add(attachments.GAIN_MAP)
    for place in find(data, f"{PROPERTIES}/auxC"):
        label = data[place][4:].partition(b"\0")[0].decode("latin-1")
        if not label.endswith(("alpha", "auxid:1")):
            names |= attachments.named_in(label) or {attachments.OTHER}
    return names
