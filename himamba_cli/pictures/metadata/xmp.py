"""XMP: titles, rights and keywords stay; thumbnails, old sizes and pointers to attachments go."""

import hashlib
import re
from collections.abc import Iterator
from xml.dom.minidom import Attr, Document, Element, Text, parseString
from xml.parsers.expat import ExpatError

from himamba_cli.pictures.metadata import attachments
from himamba_cli.pictures.metadata.text import text_of

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
NOTE = "http://ns.adobe.com/xmp/note/"
# These match a property's namespace followed by its name.
STALE = re.compile(
    r"/xap/1\.0/Thumbnails$|/note/HasExtendedXMP$|/photoshop/1\.0/(ColorMode|ICCProfile)$"
    r"|/tiff/1\.0/(Orientation|Image(Width|Length|Height)|.?Resolution|BitsPer|SamplesPer|Compression|Photometric|YCbCr)"
    r"|/exif/1\.0/(Pixel[XY]Dimension|SubjectArea|SubjectLocation|FocalPlane)"
)
ATTACHED = re.compile(
    r"/hdr-gain-map/|/HDRGainMap/|/pixeldatainfo/|/depthData/|/photos/dd/|/photos/1\.0/(container|depthmap|image|focus)/"
    r"|/photos/1\.0/camera/(MotionPhoto|MicroVideo)"
)
PANORAMA = re.compile(r"/photos/1\.0/panorama/\w+(Width|Left|Height|Top)Pixels$")
REGION_SIZE = re.compile(r"/regions/AppliedToDimensions$")
REGION = re.compile(r"/regions/Area$")

Property = Attr | Element


def resized(packet: bytes, down: float, across: float, orientation: int, dropped: set[str]) -> bytes:
    if not packet:
        return b""
    try:
        document = parse(packet)
    except ExpatError:
        dropped.add("damaged XMP")
        return b""
    for node in [node for node in properties(document) if ATTACHED.search(name_of(node))]:
        inside = [*properties(node)] if isinstance(node, Element) else []
        labels = [name_of(node), *(value_of(part) for part in inside if part.localName == "Semantic")]
        if value_of(node) != "0":
            dropped.update(attachments.named_in(" ".join(labels).replace("-", "")))
    for node in list(properties(document)):
        name = name_of(node)
        if STALE.search(name) or ATTACHED.search(name):
            remove(node)
        elif side := PANORAMA.search(name):
            set_value(node, str(round(number_of(node) * (across if side[1] in ("Width", "Left") else down))))
        elif REGION_SIZE.search(name) and len(size := fields(node, "wh")) == 2:
            width, height = (number_of(size[key]) for key in ("hw" if orientation > 4 else "wh"))
            set_value(size["w"], str(round(width * across)))
            set_value(size["h"], str(round(height * down)))
        elif REGION.search(name) and orientation != 1:
            turn_region(fields(node, "xywh"), orientation)
    return serialised(document)


def turn_region(area: dict[str, Property], orientation: int) -> None:
    """A tagged face is placed by its centre, in fractions of the picture as it is stored."""
    values = {key: number_of(node) for key, node in area.items()}
    if orientation > 4:
        values = {{"x": "y", "y": "x", "w": "h", "h": "w"}[key]: value for key, value in values.items()}
    mirrored = {"x": orientation in (2, 3, 6, 7), "y": orientation in (3, 4, 7, 8)}
    for key in area.keys() & values.keys():
        set_value(area[key], f"{1 - values[key] if mirrored.get(key) else values[key]:.6f}")


def joined(packet: bytes, extension: bytes) -> bytes:
    """One packet from the two that JPEG splits a long one into."""
    try:
        document = parse(packet)
        root = document.getElementsByTagNameNS(RDF, "RDF")[0]
        for description in descriptions(parse(extension)):
            copy = document.importNode(description, deep=True)
            parent = description.parentNode
            while isinstance(parent, Element):
                for name, value in parent.attributes.items():
                    if name.startswith("xmlns:") and not copy.hasAttribute(name):
                        copy.setAttribute(name, value)
                parent = parent.parentNode
            root.appendChild(copy)
    except (ExpatError, IndexError):
        return packet
    return serialised(document)


def split(packet: bytes, limit: int) -> tuple[bytes, bytes, bytes]:
    """A packet under the limit, an extension with the longest properties, and the digest that ties them."""
    main, extension = parse(packet), parse(packet)
    pairs = zip(
        *([node for top in descriptions(copy) for node in children(top)] for copy in (main, extension)), strict=True
    )
    excess = len(serialised(main)) + 400 - limit
    for node, twin in sorted(pairs, key=lambda pair: -length_of(pair[0])):
        remove(node if excess > 0 else twin)
        excess -= length_of(node)
    rest = serialised(extension)
    digest = hashlib.md5(rest, usedforsecurity=False).hexdigest().upper()
    descriptions(main)[0].setAttribute("xmlns:xmpNote", NOTE)
    descriptions(main)[0].setAttribute("xmpNote:HasExtendedXMP", digest)
    return serialised(main), rest, digest.encode()


def parse(packet: bytes) -> Document:
    wide = (
        "utf-16-be" if b"\0<\0" in packet[:5] and packet[0] != 0xFF else "utf-16-le" if b"<\0" in packet[:4] else None
    )
    text = packet.decode(wide, "ignore") if wide else text_of(packet)
    return parseString(text[text.find("<") : text.rfind(">") + 1])


def serialised(document: Document) -> bytes:
    return "".join(node.toxml() for node in document.childNodes).encode()


def descriptions(document: Document) -> list[Element]:
    roots = document.getElementsByTagNameNS(RDF, "RDF")
    return [node for root in roots for node in root.childNodes if isinstance(node, Element)]


def children(element: Element) -> list[Property]:
    """XMP writes a property as an attribute or as an element, as it likes."""
    attributes = [node for node in element.attributes.values() if node.prefix not in (None, "xmlns", "rdf")]
    return [*attributes, *(node for node in element.childNodes if isinstance(node, Element))]


def properties(root: Document | Element) -> Iterator[Property]:
    for element in [root, *root.getElementsByTagName("*")]:
        if isinstance(element, Element):
            yield from children(element)


def fields(structure: Property, names: str) -> dict[str, Property]:
    inside = properties(structure) if isinstance(structure, Element) else ()
    return {node.localName: node for node in inside if node.localName and node.localName in set(names)}


def name_of(node: Property) -> str:
    return f"{node.namespaceURI}{node.localName}"


def value_of(node: Property) -> str:
    return "".join(text.data for text in node.childNodes if isinstance(text, Text)).strip()


def number_of(node: Property) -> float:
    number = re.match(r"-?\d{1,12}(\.\d+)?", value_of(node))
    return float(number[0]) if number else 0


def length_of(node: Property) -> int:
    return len((node.name + node.value if isinstance(node, Attr) else node.toxml()).encode())


def set_value(node: Property, value: str) -> None:
    if isinstance(node, Attr):
        node.value = value
    elif isinstance(node.firstChild, Text):
        node.firstChild.data = value


def remove(node: Property) -> None:
    if isinstance(node, Attr):
        if node.ownerElement:
            node.ownerElement.removeAttribute(node.name)
    elif isinstance(node.parentNode, Element):
        node.parentNode.removeChild(node)
