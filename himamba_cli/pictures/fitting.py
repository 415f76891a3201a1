"""The pages that an output will have, or the reason why its format cannot hold them."""

import math
from collections.abc import Callable
from dataclasses import replace

import pyvips

from himamba_cli.errors import HimambaError
from himamba_cli.pictures import pixels
from himamba_cli.pictures.formats import AVIF, FORMATS, PNG, WEBP, Format
from himamba_cli.pictures.metadata import Metadata
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.exif import resolution_tags
from himamba_cli.pictures.picture import Page, Picture
from himamba_cli.pictures.reading import explained
from himamba_cli.pictures.settings import Settings

LOSSY_WEBP_PIXELS = 128_000_000  # beyond, the blocks' headers may overflow the 512 KB that VP8 has for them
Need = tuple[str, Callable[[Format], bool]]  # in words, and whether a format meets it


def output_pages(picture: Picture, format: Format, settings: Settings, name: str) -> list[Page]:
    first = picture.pages[0]
    if picture.format is AVIF and first.delays and first.depth > 8 and settings.depth != 8:
        raise HimambaError(
            f"{name}: a {first.depth}-bit AVIF animation is read with 8 bits; use --depth 8, or `himamba video`"
        )
    with explained(name, picture.format):
        pages = [enlarged(page, format, settings) for page in picture.pages]
    for which, total in (("it has", picture.pages), ("the output would have", pages)):
        if (gigapixels := sum(page.pixels for page in total) / 1e9) > settings.max_gigapixels:
            raise HimambaError(
                f"{name}: {which} {gigapixels:.3g} gigapixels ({total[0].size[1]}x{total[0].size[0]}), over the limit "
                f"of {settings.max_gigapixels:g}; if that is meant, raise --max-gigapixels"
            )
    needs = needs_of(pages)
    if (area := math.prod(pages[0].size)) > LOSSY_WEBP_PIXELS and quality_for(picture, WEBP, settings):
        needs.append((f"{area / 1e6:.0f} megapixels unless it is lossless", lambda other: other is not WEBP))
    refuse_unless(format, needs, name)
    return [replace(page, depth=min(depth for depth in format.depths if depth >= page.depth)) for page in pages]


def quality_for(picture: Picture, format: Format, settings: Settings) -> int | None:
    """None is lossless."""
    if format.quality is None or (picture.lossless and format.can("lossless") and settings.quality is None):
        return None
    return settings.quality or format.quality


def converts_to_srgb(colour: Colour, format: Format) -> bool:
    """Where a profile cannot be carried, the pixels are converted, so that the colours still hold."""
    return not format.can("grey-icc" if colour.icc[16:20] == b"GRAY" else "icc")


def check_alpha(frames: list[pyvips.Image], pages: list[Page], format: Format, name: str) -> None:
    """Only the pixels can tell: many a screenshot has an alpha channel that hides nothing."""
    if format.can("soft") or not pixels.has_alpha(frames[0]):
        return
    opaque = pixels.peak(frames[0])
    if any(((frame[-1] > 0) & (frame[-1] < opaque)).max() for frame in frames):
        refuse_unless(format, [("partial transparency", lambda other: other.can("soft")), *needs_of(pages)], name)
    if any(frame[-1].min() < opaque for frame in frames):
        refuse_unless(format, [("transparency", lambda other: other.can("alpha")), *needs_of(pages)], name)


def enlarged(page: Page, format: Format, settings: Settings) -> Page:
    height, width = page.upright_size
    size = settings.size_for((height, width))
    metadata = page.metadata.resized(size[0] / height, size[1] / width, page.orientation)
    metadata = metadata.stripped() if settings.strip else fitted(metadata, format)
    if converts_to_srgb(metadata.colour, format) and not metadata.colour.hdr:
        metadata.colour = Colour()
    if page.poster and format is not PNG:
        metadata.dropped.add("poster frame")
    return Page(size, settings.depth or page.depth, metadata, 1, page.delays, page.plays, page.poster and format is PNG)


def fitted(metadata: Metadata, format: Format) -> Metadata:
    """Names the kinds of metadata that the format has no place for."""
    kinds = {"EXIF": (metadata.exif, "exif"), "XMP": (metadata.xmp, "xmp"), "text": (metadata.texts, "text")}
    kinds["IPTC"] = (metadata.photoshop, "iptc")
    metadata.dropped |= {kind for kind, (there, ability) in kinds.items() if there and not format.can(ability)}
    if metadata.dpi and not format.can("dpi"):
        metadata.exif.root.tags |= resolution_tags(metadata.dpi)
    if format.codec == "jpeg" and not metadata.exif.fits_a_segment():
        metadata.exif = metadata.exif.shortened()
        metadata.dropped.add("EXIF tags too long for JPEG")
    return metadata


def needs_of(pages: list[Page]) -> list[Need]:
    side, depth = max(max(page.size) for page in pages), max(page.depth for page in pages)
    first = pages[0]
    needs: list[Need] = []
    if len(first.delays) > 1:
        needs.append((f"{first.frames} frames", lambda format: format.can("frames")))
        needs.append((f"{depth}-bit frames", lambda format: depth == 8 or format is PNG))
    if len(pages) > 1:
        needs.append((f"{len(pages)} pages", lambda format: format.can("pages")))
    if any(page.metadata.colour.hdr for page in pages):
        needs.append(("HDR", lambda format: format.can("hdr")))
    needs.append((f"a side of {side:,} pixels", lambda format: side <= format.longest_side))
    needs.append((f"{depth} bits a channel", lambda format: depth <= max(format.depths)))
    return needs


def refuse_unless(format: Format, needs: list[Need], name: str) -> None:
    for words, holds in needs:
        if not holds(format):
            able = [other.suffixes[0][1:] for other in FORMATS if all(meets(other) for _, meets in needs)]
            advice = f"use --format {' or '.join(able[:2])}" if able else "no format holds all of it at this size"
            if "bit" in words:
                advice += ", or --depth 8 to give up the finer steps"
            raise HimambaError(f"{name}: {format.name} cannot hold {words}; {advice}")
