"""EXIF: the camera's tags stay, and those that describe the old pixels go."""

import re
import struct
from copy import deepcopy
from dataclasses import dataclass, field

from himamba_cli.pictures.metadata import attachments
from himamba_cli.pictures.metadata.ifd import (
    DOUBLE,
    EXIF,
    INTEROPERABILITY,
    MAKER_NOTE,
    SHORT,
    Directory,
    Layout,
    Tag,
    rational,
)

PREFIX = b"Exif\0\0"
LONGEST_SEGMENT = 65_533
ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 274, 282, 283, 296
XMP, IPTC, PHOTOSHOP, ICC = 700, 33723, 34377, 34675
INCHES = {2: 1, 3: 2.54}
# Sizes, sample layout, compression, and pointers to pixels and previews; then blocks that are carried on their own.
STORAGE = {*range(254, 269), 273, *range(277, 282), 284, *range(288, 294), 317, *range(320, 348), *range(512, 533)}
STORAGE |= {37724, 50255, *range(0x5000, 0x5114), XMP, IPTC, PHOTOSHOP, ICC}
# Sizes, and places counted in pixels: bits a pixel, subject area and location, sensor pixels an inch.
OLD_PIXELS = {40962, 40963, 37122, 37396, 41492, 41486, 41487, 41488}
DESCRIPTION = 270
DESCRIBES_SHAPE = re.compile(rb'\{"shape":|<\?xml.{0,1000}<OME', re.DOTALL)  # as tifffile and microscopes write it
GEO_SCALE, GEO_TIE_POINTS, GEO_MATRIX, GEO_KEYS = 33550, 33922, 34264, 34735
APPLE = b"Apple iOS\0"
APPLE_TAGS = {17: attachments.MOTION_CLIP, 33: None, 48: None}  # the Live Photo's key; HDR headroom and gain


@dataclass
class Exif:
    root: Directory = field(default_factory=Directory)
    order: str = "<"

    @classmethod
    def parse(cls, block: bytes | None) -> "Exif":
        """A block that cannot be read counts as none, as it does in every viewer."""
        block = (block or b"").removeprefix(PREFIX)
        layout = Layout.of(block)
        try:
            return cls(layout.read(block, layout.first(block))[0], layout.order)
        except struct.error:
            return cls()

    def __bool__(self) -> bool:
        return bool(self.root.tags or self.root.children)

    @property
    def orientation(self) -> int:
        orientation = int(self.root.number(ORIENTATION))
        return orientation if 1 <= orientation <= 8 else 1

    @property
    def dpi(self) -> tuple[float, float] | None:
        unit = INCHES.get(int(self.root.number(RESOLUTION_UNIT, 2)), 0)
        across, down = self.root.number(X_RESOLUTION) * unit, self.root.number(Y_RESOLUTION) * unit
        return (across, down) if across > 0 and down > 0 else None

    @property
    def says_adobe_rgb(self) -> bool:
        """Cameras set to Adobe RGB embed no profile, and say so only here."""
        rules = self.root.children.get(EXIF, Directory()).children.get(INTEROPERABILITY, Directory())
        return rules.blob(1, self.order).startswith(b"R03")

    def resized(
        self, dpi: tuple[float, float] | None, down: float, across: float, orientation: int, dropped: set[str]
    ) -> "Exif":
        root = self.root.without(STORAGE | {ORIENTATION})
        if DESCRIBES_SHAPE.match(root.blob(DESCRIPTION, self.order)):
            del root.tags[DESCRIPTION]
        if (root.tags.keys() | root.children.keys()) <= {X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT}:
            return Exif()
        if dpi:
            root.tags |= resolution_tags(dpi)
        if EXIF in root.children:
            camera = root.children[EXIF] = root.children[EXIF].without(OLD_PIXELS)
            note = camera.blob(MAKER_NOTE, self.order)
            if note.startswith(APPLE):
                camera.tags[MAKER_NOTE] = camera.tags[MAKER_NOTE]._replace(values=without_apple_links(note, dropped))
        if orientation == 1:
            scale_map_coordinates(root, down, across)
        elif GEO_KEYS in root.tags:
            root = root.without({GEO_SCALE, GEO_TIE_POINTS, GEO_MATRIX, GEO_KEYS})
            dropped.add("map coordinates")
        return Exif(root, self.order)

    def fits_a_segment(self) -> bool:
        return len(PREFIX + self.block()) <= LONGEST_SEGMENT

    def shortened(self) -> "Exif":
        """Without its longest tags, until it fits in a JPEG file."""
        exif = deepcopy(self)
        while not exif.fits_a_segment():
            tags = [(holder, number) for holder in (exif.root, *exif.root.children.values()) for number in holder.tags]
            holder, number = max(tags, key=lambda tag: len(tag[0].blob(tag[1], self.order)))
            del holder.tags[number]
        return exif

    def start(self, header: bytes) -> tuple[bytes, int]:
        """The start of a TIFF file or EXIF block, and the maker note's offset if the note is in it.

        Canon's, Sony's and other notes point into themselves from the start of the block, so a note must not move.
        """
        camera = self.root.children.get(EXIF, Directory())
        offset = camera.tags[MAKER_NOTE].offset if MAKER_NOTE in camera.tags else 0
        if not len(header) <= offset < 2**16:
            return header, 0
        start = header.ljust(offset, b"\0") + camera.blob(MAKER_NOTE, self.order)
        return start + bytes(len(start) % 2), offset

    def block(self) -> bytes:
        if not self:
            return b""
        layout = Layout(self.order)
        start, note_offset = self.start(layout.header(0))
        # Some readers want the first directory straight after the header; it fits in the room that it had there.
        front = layout.header(8) + layout.write(self.root, 8, note_offset)
        if not note_offset or len(front) <= note_offset:
            return front + start[len(front) :]
        return layout.header(len(start)) + start[8:] + layout.write(self.root, len(start), note_offset)


def resolution_tags(dpi: tuple[float, float]) -> dict[int, Tag]:
    return {X_RESOLUTION: rational(dpi[0]), Y_RESOLUTION: rational(dpi[1]), RESOLUTION_UNIT: Tag(SHORT, (2,))}


def without_apple_links(note: bytes, dropped: set[str]) -> bytes:
    """Entries go and nothing else moves, so the note's offsets hold."""
    end = 16 + 12 * int.from_bytes(note[14:16])
    entries = [note[at : at + 12] for at in range(16, min(end, len(note)), 12)]
    kept = [entry for entry in entries if int.from_bytes(entry[:2]) not in APPLE_TAGS]
    dropped.update(filter(None, (APPLE_TAGS.get(int.from_bytes(entry[:2])) for entry in entries)))
    return (note[:14] + len(kept).to_bytes(2) + b"".join(kept)).ljust(end, b"\0") + note[end:]


def scale_map_coordinates(root: Directory, down: float, across: float) -> None:
    """Keep a GeoTIFF where it is on the map."""
    if GEO_KEYS not in root.tags:
        return
    keys = root.tags[GEO_KEYS].values
    centred = any(keys[at : at + 4] == (1025, 0, 1, 2) for at in range(4, len(keys), 4))  # RasterPixelIsPoint
    found = {number: list(tag.values) for number, tag in root.tags.items() if tag.type == DOUBLE}
    for axis, factor in enumerate((across, down)):
        shift = (factor - 1) / 2 if centred else 0
        if GEO_SCALE in found:
            found[GEO_SCALE][axis] /= factor
        if points := found.get(GEO_TIE_POINTS):
            points[axis::6] = [place * factor + shift for place in points[axis::6]]
        if matrix := found.get(GEO_MATRIX):
            for row in (0, 4):
                matrix[row + axis] /= factor
                matrix[row + 3] -= matrix[row + axis] * shift
    root.tags |= {number: Tag(DOUBLE, tuple(values)) for number, values in found.items()}
