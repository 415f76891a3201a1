"""TIFF's directories of tags, which EXIF borrows. Values keep their types, so that a tag is written as it was read."""

import mmap
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED, DOUBLE, LONG8 = 1, 2, 3, 4, 5, 7, 12, 16
CODES = {1: "s", 2: "s", 3: "H", 4: "I", 5: "II", 6: "s", 7: "s", 8: "h", 9: "i", 10: "ii", 11: "f", 12: "d", 13: "I"}
CODES |= {16: "Q", 17: "q", 18: "Q", 129: "s"}
EXIF, GPS, INTEROPERABILITY, MAKER_NOTE = 34665, 34853, 40965, 37500
CHILDREN = {None: (EXIF, GPS), EXIF: (INTEROPERABILITY,)}
LAYERS = 37724  # Photoshop's, which can be far larger than the picture


class Tag(NamedTuple):
    type: int
    values: bytes | tuple  # a rational is two values
    offset: int = 0  # where the values stood


def rational(value: float) -> Tag:
    fraction = Fraction(min(value, 2**32 - 1)).limit_denominator(max(1, min(10_000, int(2**31 / (value + 1)))))
    return Tag(RATIONAL, (fraction.numerator, fraction.denominator))


@dataclass
class Directory:
    tags: dict[int, Tag] = field(default_factory=dict)
    children: dict[int, "Directory"] = field(default_factory=dict)

    def number(self, tag: int, default: float = 0) -> float:
        kind, values, _ = self.tags.get(tag, Tag(0, ()))
        if kind == RATIONAL and values:
            return values[0] / values[1] if values[1] else default
        return values[0] if values else default

    def blob(self, tag: int, order: str) -> bytes:
        """The bytes of a tag, whichever type they were declared as."""
        if tag not in self.tags:
            return b""
        kind, values, _ = self.tags[tag]
        return values if isinstance(values, bytes) else struct.pack(f"{order}{len(values)}{CODES[kind][0]}", *values)

    def without(self, tags: set[int]) -> "Directory":
        kept = {number: tag for number, tag in self.tags.items() if number not in tags}
        return Directory(kept, {number: child for number, child in self.children.items() if number not in tags})


@dataclass(frozen=True)
class Layout:
    """The byte order and the width of offsets."""

    order: str = "<"
    big: bool = False

    @classmethod
    def of(cls, data: bytes | mmap.mmap) -> "Layout":
        return cls("<" if data[:2] == b"II" else ">", b"+" in data[2:4])

    @property
    def pointer(self) -> struct.Struct:
        return struct.Struct(self.order + ("Q" if self.big else "I"))

    @property
    def count(self) -> struct.Struct:
        return struct.Struct(self.order + ("Q" if self.big else "H"))

    @property
    def entry(self) -> struct.Struct:
        return struct.Struct(self.order + ("HHQ8s" if self.big else "HHI4s"))

    def header(self, first: int) -> bytes:
        version = struct.pack(self.order + "3H", 43, 8, 0) if self.big else struct.pack(self.order + "H", 42)
        return (b"II" if self.order == "<" else b"MM") + version + self.pointer.pack(first)

    def first(self, data: bytes | mmap.mmap) -> int:
        return self.pointer.unpack_from(data, self.pointer.size)[0]

    def read(self, data: bytes | mmap.mmap, start: int, parent: int | None = None) -> tuple[Directory, int]:
        """A directory and the offset of the next. Cameras and editors leave broken tags, which are passed over."""
        directory, entry, pointer = Directory(), self.entry, self.pointer
        table = start + self.count.size
        end = table + self.count.unpack_from(data, start)[0] * entry.size
        unread, followed = 2 * len(data), set()
        for at in range(table, end, entry.size):
            number, kind, count, inline = entry.unpack_from(data, at)
            code = CODES.get(kind, "")
            size = 0 if number == LAYERS else count * struct.calcsize(self.order + code)
            offset = pointer.unpack(inline)[0] if size > pointer.size else 0
            if not code or offset + size > len(data) or size > unread:
                continue
            unread -= size
            raw = data[offset : offset + size] if size > pointer.size else inline[:size]
            values = raw if code == "s" or not raw else struct.unpack(f"{self.order}{count * len(code)}{code[0]}", raw)
            if number not in CHILDREN.get(parent, ()):
                directory.tags[number] = Tag(kind, values, offset)
            elif values and 0 < values[0] < len(data) - entry.size and number not in followed:
                followed.add(number)
                with suppress(struct.error):
                    directory.children[number] = self.read(data, int(values[0]), number)[0]
        return directory, pointer.unpack_from(data, end)[0] if end + pointer.size <= len(data) else 0

    def table_size(self, directory: Directory) -> int:
        """The bytes of a written directory before its pointer to the next."""
        return self.count.size + (len(directory.tags) + len(directory.children)) * self.entry.size

    def write(self, directory: Directory, start: int, note_offset: int = 0) -> bytes:
        """A directory to stand at `start`, then its values. With `note_offset` the maker note is already there."""
        pointer = self.pointer
        values_start = start + self.table_size(directory) + pointer.size
        table, values = bytearray(), bytearray()
        for number in sorted(directory.tags | directory.children):
            here = values_start + len(values)
            if number in directory.children:
                table += self.entry.pack(number, LONG8 if self.big else LONG, 1, pointer.pack(here))
                values += self.write(directory.children[number], here, note_offset)
                continue
            kind, raw = directory.tags[number].type, directory.blob(number, self.order)
            count = len(raw) // struct.calcsize(self.order + CODES[kind])
            if number == MAKER_NOTE and note_offset:
                raw = pointer.pack(note_offset)
            elif len(raw) > pointer.size:
                values += raw + bytes(len(raw) % 2)
                raw = pointer.pack(here)
            table += self.entry.pack(number, kind, count, raw)
        return self.count.pack(len(table) // self.entry.size) + table + bytes(pointer.size) + values
