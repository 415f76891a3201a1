"""What is kept, what is brought up to date and what is dropped, as Pillow and tifffile read it back."""

import io
import struct
import zlib
from xml.etree import ElementTree

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from picture_files import by_pillow, levels_apart, png_bytes, save, smooth
from PIL import Image, ImageCms, IptcImagePlugin, PngImagePlugin

from himamba_cli.errors import HimambaError
from himamba_cli.pictures.codecs import boxes
from himamba_cli.pictures.metadata import Metadata, xmp
from himamba_cli.pictures.metadata.colour import PRIMARIES, matrix_profile
from himamba_cli.pictures.metadata.exif import Exif
from himamba_cli.pictures.metadata.ifd import ASCII, EXIF, GPS, LONG, RATIONAL, SHORT, Directory, Layout, Tag
from himamba_cli.pictures.reading import open_picture, read_pixels, read_rgb

pillow_heif.register_heif_opener()
P3 = matrix_profile(PRIMARIES[12], None, grey=False)
TAGGED = [".jpg", ".png", ".tif", ".webp", ".avif", ".heic"]
NAMESPACES = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "hdrgm": "http://ns.adobe.com/hdr-gain-map/1.0/",
    "GCamera": "http://ns.google.com/photos/1.0/camera/",
    "GDepth": "http://ns.google.com/photos/1.0/depthmap/",
    "GPano": "http://ns.google.com/photos/1.0/panorama/",
    "Container": "http://ns.google.com/photos/1.0/container/",
    "Item": "http://ns.google.com/photos/1.0/container/item/",
    "rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "area": "http://ns.adobe.com/xmp/sType/Area#",
}


def packet(attributes="", elements=""):
    spaces = " ".join(f'xmlns:{prefix}="{address}"' for prefix, address in NAMESPACES.items())
    return (
        f'<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        f'<rdf:RDF xmlns:rdf="{xmp.RDF}"><rdf:Description rdf:about="" {spaces} {attributes}>'
        f'<dc:title>Fjörd</dc:title>{elements}</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
    ).encode()


def camera_tags(orientation=1, note=None):
    tags = Image.Exif()
    tags.update({271: "Maker", 274: orientation, 282: 300.0, 283: 150.0, 296: 2})
    tags[EXIF] = {36867: "2020:01:02 03:04:05", 40962: 32, 40963: 24} | ({37500: note} if note else {})
    tags[GPS] = {1: "N", 2: (59.0, 20.0, 1.5)}
    return tags.tobytes()


def photograph(path, orientation=1):
    stale = packet(
        f'tiff:Orientation="{orientation}" exif:PixelXDimension="32"', "<xmp:Thumbnails>old</xmp:Thumbnails>"
    )
    return save(path, exif=camera_tags(orientation), xmp=stale, icc_profile=P3, quality=95)


def as_srgb(path):
    image = Image.open(path)
    if profile := image.info.get("icc_profile"):
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    return np.asarray(image.convert("RGB")).astype(int)


@pytest.mark.parametrize("suffix", TAGGED)
def test_tags_survive_into_each_format_and_out_of_it(convert, tmp_path, suffix):
    once = convert(photograph(tmp_path / "a.jpg", orientation=6), suffix).rename(tmp_path / f"once{suffix}")
    for path, scale in ((once, 2), (convert(once, ".jpg"), 4)):
        image = Image.open(path)
        tags, text = image.getexif(), image.info["xmp"].decode()
        assert image.size == (24 * scale, 32 * scale)
        assert (tags[271], tags.get(274, 1), tags[282], tags[283]) == ("Maker", 1, 150 * scale, 300 * scale)
        assert tags.get_ifd(EXIF) == {36867: "2020:01:02 03:04:05"}
        assert tags.get_ifd(GPS)[2] == (59, 20, 1.5)
        assert image.info["icc_profile"] == P3
        assert "Fjörd" in text and not any(word in text for word in ("Orientation", "PixelX", "Thumbnails"))


def test_jpeg_xl_keeps_tags(convert, tmp_path):
    once = convert(photograph(tmp_path / "a.jpg", orientation=6), ".jxl").rename(tmp_path / "once.jxl")
    image = Image.open(convert(once, ".jpg"))
    assert (image.size, image.getexif()[271], image.info["icc_profile"]) == ((96, 128), "Maker", P3)
    assert "Fjörd" in image.info["xmp"].decode()


@pytest.mark.parametrize("suffix", TAGGED)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(convert, tmp_path, suffix, orientation):
    source = save(tmp_path / f"a{suffix}", exif=camera_tags(orientation), quality=98)
    upright = by_pillow(save(tmp_path / "b.png", exif=camera_tags(orientation)))[0]
    assert levels_apart(by_pillow(convert(source, ".png", scale=1))[0], upright) < 3


@pytest.mark.parametrize("suffix", TAGGED)
def test_strip_leaves_only_the_colours(convert, tmp_path, suffix):
    output = convert(photograph(tmp_path / "a.jpg", orientation=6), suffix, strip=True)
    assert not any(secret in output.read_bytes() for secret in (b"Maker", b"2020:01", "Fjörd".encode()))
    image = Image.open(output)
    assert (image.size, image.info["icc_profile"], image.getexif().get_ifd(GPS)) == ((48, 64), P3, {})


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp"])
def test_the_print_size_holds_and_no_resolution_is_invented(convert, tmp_path, suffix):
    source = save(tmp_path / f"a{suffix}", dpi=(300, 200))
    assert Image.open(convert(source, scale=1.5)).info["dpi"] == pytest.approx((450, 300), abs=0.02)
    metadata = open_picture(convert(save(tmp_path / "plain.png"), suffix)).pages[0].metadata
    assert not metadata.dpi and not metadata.exif.dpi


@pytest.mark.parametrize("suffix", [".jpg", ".tif", ".png"])
def test_the_thumbnail_goes_and_the_maker_note_stays_where_it_points(convert, tmp_path, suffix):
    layout, note = Layout(">"), b"a note that points into itself"
    root = Directory({256: Tag(LONG, (32,)), 271: Tag(ASCII, b"Canon\0")}, {EXIF: Directory({37500: Tag(7, note)})})
    block = bytearray(layout.header(8) + layout.write(root, 8))
    struct.pack_into(">I", block, 8 + layout.table_size(root), len(block))
    block += layout.write(Directory({513: Tag(LONG, (len(block) + 30,)), 514: Tag(LONG, (9,))}), len(block))
    data = convert(save(tmp_path / "a.jpg", exif=b"Exif\0\0" + block + b"THUMBNAIL"), suffix).read_bytes()
    assert data.index(note) - data.index(b"MM\0*") == block.index(note)
    assert b"THUMBNAIL" not in data
    assert Image.open(io.BytesIO(data)).getexif().get_ifd(EXIF)[37500] == note


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.integers(1, 30000),
        st.builds(Tag, st.just(ASCII), st.binary(min_size=1, max_size=12), st.just(0))
        | st.builds(Tag, st.just(SHORT), st.lists(st.integers(0, 65535), min_size=1, max_size=6).map(tuple), st.just(0))
        | st.builds(Tag, st.just(RATIONAL), st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 9)), st.just(0)),
    ),
    st.sampled_from("<>"),
    st.booleans(),
)
def test_a_directory_is_read_as_it_was_written(tags, order, big):
    layout = Layout(order, big)
    header = layout.header(len(layout.header(0)))
    data = header + layout.write(Directory(tags, {GPS: Directory(tags)}), len(header)) + bytes(24)
    root = Exif.parse(data).root
    for directory in (root, root.children[GPS]):
        assert {number: tag._replace(offset=0) for number, tag in directory.tags.items()} == tags


def test_captions_comments_and_prompts_are_kept(convert, tmp_path):
    caption = b"\x1c\x02\x78\x00\x05Hello"
    resources = b"8BIM\x04\x04\0\0" + len(caption).to_bytes(4) + caption + b"8BIM\x04\x0c\0\0\0\0\0\x04OLD!"
    extra = b"\xff\xed" + (len(resources) + 16).to_bytes(2) + b"Photoshop 3.0\0" + resources
    path = save(tmp_path / "a.jpg", comment="naïve", extra=extra)
    for suffix in (".png", ".jpg", ".tif"):
        path = convert(path, suffix, scale=1)
        assert b"OLD!" not in path.read_bytes()
        assert suffix != ".jpg" or Image.open(path).info["comment"].decode() == "naïve"
    assert IptcImagePlugin.getiptcinfo(Image.open(path)) == {(2, 120): b"Hello"}
    texts = PngImagePlugin.PngInfo()
    texts.add_text("parameters", "a cat, 猫")
    texts.add_text("workflow", "{}" * 50000, zip=True)
    assert Image.open(convert(save(tmp_path / "b.png", pnginfo=texts))).text == {
        "parameters": "a cat, 猫",
        "workflow": "{}" * 50000,
    }


def test_exif_as_gimp_stores_it_in_png(convert, tmp_path):
    block = camera_tags(orientation=6)
    text = zlib.compress(f"\nexif\n{len(block):8}\n{block.hex(chr(10), -36)}\n".encode())
    (tmp_path / "a.png").write_bytes(png_bytes(smooth(), (b"zTXt", b"Raw profile type exif\0\0" + text)))
    image = Image.open(convert(tmp_path / "a.png"))
    assert (image.size, image.getexif()[271], 274 in image.getexif(), image.text) == ((48, 64), "Maker", False, {})


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".tif", ".bmp", ".tga", ".gif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_gamma_holds_in_formats_that_have_none(convert, tmp_path, suffix, channels):
    (tmp_path / "a.png").write_bytes(
        png_bytes(np.full((8, 8, channels), 55, np.uint8), (b"gAMA", (100000).to_bytes(4)))
    )
    assert np.abs(as_srgb(convert(tmp_path / "a.png", suffix)) - 128).max() <= 1  # 55 of 255 in linear light


@pytest.mark.parametrize("suffix", [".bmp", ".gif", ".jpg", ".png", ".avif"])
def test_display_p3_named_by_code_points_keeps_its_colours(convert, tmp_path, suffix):
    flat = np.full((16, 16, 3), (200, 100, 80), np.uint8)
    source = save(
        tmp_path / "a.heic", flat, quality=95, color_primaries=12, transfer_characteristics=13, matrix_coefficients=6
    )
    assert np.abs(as_srgb(convert(source, suffix)) - (215, 93, 73)).max() <= 3  # by the matrices in CSS Color 4


@pytest.mark.parametrize("suffix", [".png", ".avif", ".heic"])
@pytest.mark.parametrize("quality", [None, 90])
@pytest.mark.parametrize("depth", [8, 10])
def test_hdr_stays_hdr(convert, tmp_path, suffix, quality, depth):
    source = tmp_path / "a.png"
    source.write_bytes(png_bytes(smooth(dtype=np.uint16), (b"cICP", bytes([9, 16, 0, 1]))))
    output = convert(source, suffix, depth=depth, quality=quality)
    assert open_picture(output).pages[0].metadata.colour.cicp == (9, 16)
    assert np.abs(read_rgb(output) - read_rgb(convert(source, ".png", depth=16)).astype(int)).mean() < 2
    with pytest.raises(HimambaError, match="JPEG cannot hold HDR; use --format png"):
        convert(source, ".jpg", depth=8)


def test_a_gain_map_and_motion_clip_go_with_their_tags_and_are_named(himamba, trivial_weights, tmp_path):
    items = "".join(f'<Container:Item Item:Semantic="{kind}"/>' for kind in ("Primary", "GainMap", "MotionPhoto"))
    pointers = packet(
        'hdrgm:Version="1.0" GCamera:MotionPhoto="1" GDepth:Format="RangeInverse"',
        f"<Container:Directory>{items}</Container:Directory>",
    )
    source = save(tmp_path / "a.jpg", format="MPO", save_all=True, append_images=[Image.new("L", (8, 8))], xmp=pointers)
    source.write_bytes(source.read_bytes() + b"\0\0\0\x18ftypmp42 a clip")
    result = himamba("upscale", source, "-m", trivial_weights)
    assert result.out.endswith("dropped: HDR gain map, depth map, motion clip\n")
    data = (tmp_path / "a_x4.jpg").read_bytes()
    assert not any(word in data for word in (b"MPF", b"hdrgm:", b"MotionPhoto", b"GainMap", b"GDepth:", b"ftyp"))
    assert data.endswith(b"\xff\xd9") and "Fjörd".encode() in data


def test_apples_note_loses_its_links_and_nothing_else(convert, tmp_path):
    entries = [struct.pack(">HHII", tag, 9, 1, 1000 + tag) for tag in (1, 17, 20, 33)]
    source = save(
        tmp_path / "a.jpg", exif=camera_tags(note=b"Apple iOS\0\0\1MM\0\4" + b"".join(entries) + b"\0\0\0\0end")
    )
    note = Image.open(convert(source)).getexif().get_ifd(EXIF)[37500]
    assert note == b"Apple iOS\0\0\1MM\0\2" + entries[0] + entries[2] + bytes(28) + b"end"


@pytest.mark.parametrize(
    "label, names",
    [
        ("urn:com:apple:photo:2020:aux:hdrgainmap", {"HDR gain map"}),
        ("urn:mpeg:hevc:2015:auxid:2", {"depth map"}),
        ("urn:com:apple:photo:2018:aux:portraiteffectsmatte", {"attached pictures"}),
        ("urn:mpeg:hevc:2015:auxid:1", set()),
    ],
)
def test_what_a_heic_attaches_is_named(label, names):
    properties = boxes.box(b"iprp", boxes.box(b"ipco", boxes.box(b"auxC", bytes(4) + label.encode() + b"\0")))
    assert boxes.attached(boxes.box(b"meta", bytes(4) + properties)) == names


def test_xmp_longer_than_a_jpeg_segment_comes_back_whole(convert, tmp_path):
    source = tmp_path / "a.png"
    long = packet(elements=f"<dc:source>{'x' * 200_000}</dc:source>")
    source.write_bytes(png_bytes(smooth(), (b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + long)))
    jpeg = convert(source, ".jpg")
    assert "Fjörd" in Image.open(jpeg).info["xmp"].decode()
    tree = ElementTree.fromstring(Image.open(convert(jpeg, ".png")).info["xmp"])
    assert tree.find(".//dc:source", NAMESPACES).text == "x" * 200_000


def test_exif_longer_than_a_jpeg_segment_keeps_what_fits(convert, tmp_path):
    tags = Image.Exif()
    tags.update({270: "x" * 70_000, 271: "Maker"})
    assert dict(Image.open(convert(save(tmp_path / "a.png", exif=tags), ".jpg")).getexif()) == {271: "Maker"}


@pytest.mark.parametrize("suffix, orientation", [*((".webp", n) for n in range(1, 9)), (".heic", 3), (".heic", 6)])
def test_tagged_faces_and_panoramas_follow_the_pixels(convert, tmp_path, suffix, orientation):
    array = np.zeros((20, 40, 3), np.uint8)
    array[4:6, 2:6] = 255
    face = '<rs:Area area:x="0.1" area:y="0.25" area:w="0.1" area:h="0.1"/>'
    source = save(
        tmp_path / f"a{suffix}",
        array,
        lossless=True,
        exif=camera_tags(orientation),
        xmp=packet('GPano:FullPanoWidthPixels="40"', face),
    )
    output = convert(source, ".webp")
    text = Image.open(output).info["xmp"]
    area = ElementTree.fromstring(text).find(".//rs:Area", NAMESPACES)
    x, y = (float(area.get(f"{{{NAMESPACES['area']}}}{key}")) for key in "xy")
    result = read_pixels(output)
    assert result[int(y * len(result)), int(x * result.shape[1]), 0] > 200
    assert b'FullPanoWidthPixels="80"' in text


def test_a_map_stays_in_its_place(convert, tmp_path):
    tags = [(33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (1, 2, 0, 500, 900, 0)), (34735, "H", 4, (1, 1, 0, 0))]
    tifffile.imwrite(tmp_path / "a.tif", smooth(), extratags=tags)
    with tifffile.TiffFile(convert(tmp_path / "a.tif")) as result:
        assert [result.pages[0].tags[tag].value for tag in (33550, 33922)] == [(5, 10, 0), (2, 4, 0, 500, 900, 0)]
        assert "shape" not in result.pages[0].description


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".heic", ".webp", ".avif", ".bmp"])
def test_a_grey_profile_is_kept_or_applied(convert, tmp_path, suffix):
    linear = matrix_profile(PRIMARIES[1], 1.0, grey=True)
    output = convert(save(tmp_path / "a.png", np.full((16, 16, 1), 55, np.uint8), icc_profile=linear), suffix)
    assert np.abs(as_srgb(output) - 128).max() <= 1


def test_a_bmp_with_a_profile_is_read_with_it(convert, tmp_path):
    rows = bytes([80, 100, 200] * 16)
    header = struct.pack("<IiiHHII16x16x4s48xIII4x", 124, 4, 4, 1, 24, 0, 48, b"DEBM", 0, 124 + 48, len(P3))
    (tmp_path / "a.bmp").write_bytes(struct.pack("<2sI4xI", b"BM", 186 + len(P3), 138) + header + rows + P3)
    assert np.abs(as_srgb(convert(tmp_path / "a.bmp")) - (215, 93, 73)).max() <= 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-16-le", "latin-1"])
def test_xmp_in_any_encoding_survives_even_a_gif(convert, tmp_path, encoding):
    source = save(tmp_path / "a.jpg", xmp=packet().decode().encode(encoding, "ignore"))
    gif = convert(source, ".gif")
    assert len(by_pillow(gif)) == 1
    assert "Fjörd" in Image.open(convert(gif, ".png")).info["xmp"].decode()


def test_a_broken_pointer_costs_no_other_tag(convert, tmp_path):
    entries = struct.pack("<HHI4s", 271, 2, 4, b"Abc") + struct.pack("<HHIIHHII", 274, 3, 1, 6, GPS, 4, 1, 50)
    block = b"Exif\0\0II*\0\x08\0\0\0\x03\0" + entries + bytes(4) + b"\xff" * 40
    result = Image.open(convert(save(tmp_path / "a.jpg", exif=block)))
    assert (result.size, dict(result.getexif())) == ((48, 64), {271: "Abc"})


@pytest.mark.parametrize("suffix, strip", [(".jpg", True), (".bmp", False)])
def test_a_cameras_adobe_rgb_holds_without_its_tags(convert, tmp_path, suffix, strip):
    tags = Image.Exif()
    tags[EXIF] = {40961: 0xFFFF, 40965: {1: "R03"}}
    source = save(tmp_path / "a.jpg", np.full((16, 16, 3), (200, 100, 50), np.uint8), exif=tags, quality=100)
    assert np.abs(as_srgb(convert(source, suffix, strip=strip)) - (227, 100, 42)).max() <= 2


@pytest.mark.parametrize(
    "chunks",
    [
        [(b"gAMA", (45455).to_bytes(4)), (b"cHRM", (30000).to_bytes(4) * 8)],
        [(b"gAMA", (1).to_bytes(4))],
        [(b"pHYs", bytes(8))],
    ],
)
def test_senseless_chunks_are_passed_over(convert, tmp_path, chunks):
    (tmp_path / "a.png").write_bytes(png_bytes(smooth(), *chunks))
    assert np.abs(as_srgb(convert(tmp_path / "a.png", ".bmp", scale=1)) - smooth()).mean() < 1


def test_imagemagicks_copies_of_stale_tags_go(convert, tmp_path):
    keys = ["exif:Orientation", "exif:PixelXDimension", "exif:thumbnail:Compression", "exif:Make"]
    (tmp_path / "a.png").write_bytes(png_bytes(smooth(), *((b"tEXt", f"{key}\0 6".encode()) for key in keys)))
    assert list(Image.open(convert(tmp_path / "a.png")).text) == ["exif:Make"]


@pytest.mark.parametrize("end", [b"AXS!" + bytes(8), b"\xa1\xb2\xc3\xd4", b"cbipcbbl"])
def test_tags_after_a_jpeg_are_named(tmp_path, end):
    (dropped,) = open_picture(save(tmp_path / "a.jpg").read_bytes() + bytes(20) + end).pages[0].metadata.dropped
    assert "tags at the end" in dropped


def test_a_clipping_path_that_cannot_turn_is_named():
    metadata = Metadata(photoshop=struct.pack(">4sHHI", b"8BIM", 2000, 0, 26) + bytes(26))
    assert (metadata.resized(2, 2, 1), metadata.resized(2, 2, 6)) == (metadata, Metadata(dropped={"clipping paths"}))
