"""Everything in a picture file but its pixels, in a form that any format can be given."""

from dataclasses import dataclass, field, replace

from himamba_cli.pictures.metadata import photoshop, xmp
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.exif import Exif

COMMENT = "Comment"


@dataclass
class Metadata:
    colour: Colour = field(default_factory=Colour)
    dpi: tuple[float, float] | None = None  # across, down
    exif: Exif = field(default_factory=Exif)
    xmp: bytes = b""
    photoshop: bytes = b""  # image resources, which hold IPTC
    texts: list[tuple[str, str]] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)  # what the file held that no output will

    def stripped(self) -> "Metadata":
        """Only what decides how the picture looks and prints."""
        return Metadata(self.colour, self.dpi, dropped=self.dropped)

    def resized(self, down: float, across: float, orientation: int) -> "Metadata":
        """For the picture turned upright, then enlarged by these factors."""
        dpi = self.dpi or self.exif.dpi
        if dpi:
            dpi = dpi[::-1] if orientation > 4 else dpi
            dpi = (dpi[0] * across, dpi[1] * down)
        dropped = set(self.dropped)
        return replace(
            self,
            dpi=dpi,
            exif=self.exif.resized(dpi, down, across, orientation, dropped),
            xmp=xmp.resized(self.xmp, down, across, orientation, dropped),
            photoshop=photoshop.lasting(self.photoshop, orientation, dropped),
            dropped=dropped,
        )
