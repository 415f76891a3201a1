"""Pixels, frames and pages through each format."""

import io
import shutil
import struct
import zlib
from types import SimpleNamespace

import av
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from picture_files import by_ffmpeg, by_pillow, levels_apart, png_bytes, png_chunk, save, smooth, timing
from PIL import Image

from himamba_cli.errors import HimambaError
from himamba_cli.pictures import output as outputs
from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs import codec_for, gif, png, tiff
from himamba_cli.pictures.formats import FORMATS, format_named, identify
from himamba_cli.pictures.picture import Page
from himamba_cli.pictures.reading import decode_frames, open_picture, read_pixels, read_rgb
from himamba_cli.video.scheduling import ordinary_priority

pillow_heif.register_heif_opener()
ANIMATED = [".png", ".webp", ".gif", ".avif"]


def encoded(name, array, strip_height=1000, quality=None, depth=None):
    file, strips = io.BytesIO(), [array[top : top + strip_height] for top in range(0, len(array), strip_height)]
    page = Page(array.shape[:2], depth or 8 * array.itemsize)
    codec_for(format_named(name)).write(file, outputs.Output([page], outputs.Rows(strips), quality, b"stamp"))
    return file.getvalue()


def as_rgba(array):
    colour = array[..., :3] if array.shape[2] > 2 else array[..., :1].repeat(3, 2)
    return np.dstack([colour, array[..., -1] if array.shape[2] in (2, 4) else np.full_like(array[..., 0], 255)])


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.sampled_from(["png", "tif", "bmp", "tga", "webp", "jxl"]),
    st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(1, 4)),
    st.booleans(),
    st.integers(1, 9),
    st.integers(1, 3000),
)
def test_lossless_formats_give_back_every_sample_however_the_rows_come(name, shape, deep, strip_height, band_bytes):
    dtype = np.uint16 if deep and 16 in format_named(name).depths else np.uint8
    array = np.random.default_rng(band_bytes).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outputs, "BAND_BYTES", band_bytes)
        data = encoded(name, array, strip_height)
    back = read_pixels(data)
    assert np.array_equal(back, array) if dtype == np.uint16 else np.array_equal(as_rgba(back), as_rgba(array))
    if name == "tif":
        assert np.array_equal(tifffile.imread(io.BytesIO(data)).reshape(shape), array)
    elif dtype == np.uint8 and name != "jxl":
        assert np.array_equal(Image.open(io.BytesIO(data)).convert("RGBA"), as_rgba(array))


@pytest.mark.parametrize("name", ["avif", "heic"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("depth", [8, 10])
def test_avif_and_heic_are_lossless_too(name, channels, depth):
    array = smooth(32, 48, channels, np.uint16) >> (16 - depth)
    back = read_pixels(encoded(name, array.astype(np.uint8) if depth == 8 else array, depth=depth))
    back = back if depth == 8 else back >> (16 - depth)
    assert np.array_equal(as_rgba(back), as_rgba(array))


def test_a_png_stream_has_the_right_checksum(monkeypatch):
    monkeypatch.setattr(outputs, "BAND_BYTES", 500)
    data = encoded("png", smooth())
    stream = b"".join(data[place] for kind, place in codec_for(FORMATS[0]).chunks(data) if kind == b"IDAT")
    assert len(zlib.decompress(stream)) == 24 * (1 + 32 * 3)


@pytest.mark.parametrize("shape", [(64, 8, 3), (201, 37, 3), (130, 50, 1)])
def test_a_jpeg_joined_from_bands_is_the_jpeg_coded_whole(monkeypatch, shape, tmp_path):
    array = smooth(*shape)
    whole = encoded("jpg", array, quality=95)
    monkeypatch.setattr(outputs, "BAND_BYTES", 1)
    assert encoded("jpg", array, 7, quality=95) == whole
    assert np.abs(np.asarray(Image.open(io.BytesIO(whole))).reshape(shape) - array.astype(int)).mean() < 1


def test_jpeg_is_95_without_subsampling_unless_told(convert, tmp_path):
    source = save(tmp_path / "a.jpg", quality=60)
    for options, quality in (({}, 95), ({"quality": 70}, 70)):
        result, like = Image.open(convert(source, **options)), Image.open(save(tmp_path / "b.jpg", quality=quality))
        assert result.quantization == like.quantization
        assert all(layer[1:3] == (1, 1) for layer in result.layer)


@pytest.mark.parametrize("suffix", [".webp", ".avif", ".heic", ".jxl"])
def test_lossless_stays_lossless_and_lossy_lossy(convert, tmp_path, suffix):
    png, jpeg = save(tmp_path / "a.png"), save(tmp_path / "b.jpg")
    assert np.array_equal(read_pixels(convert(png, suffix)), read_pixels(convert(png)))
    assert open_picture(convert(png, suffix)).lossless
    assert not open_picture(convert(png, suffix, quality=80)).lossless
    assert not open_picture(convert(jpeg, suffix)).lossless
    assert np.abs(read_rgb(convert(jpeg, suffix)) - read_rgb(convert(jpeg, ".png")).astype(int)).mean() < 2


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jxl"])
def test_sixteen_bits_keep_their_fine_steps(convert, tmp_path, suffix):
    ramp = np.broadcast_to((30000 + 4 * np.arange(48, dtype=np.uint16))[None, :, None], (8, 48, 3))
    source = tmp_path / "ramp.png"
    source.write_bytes(png_bytes(ramp))
    row = read_pixels(convert(source, suffix))[8, 2:-2, 1].astype(int)
    assert np.abs(row - (30000 + 2 * np.arange(2, 94) - 1)).max() <= 1


def test_the_colour_under_transparent_pixels_does_not_bleed(convert, tmp_path):
    array = np.zeros((16, 16, 4), np.uint8) + np.uint8([0, 255, 0, 0])
    array[4:12, 4:12] = (255, 0, 0, 255)
    result = read_pixels(convert(save(tmp_path / "a.png", array)))
    assert np.abs(result[result[..., 3] > 0][:, :3] - np.array([255, 0, 0])).max() <= 2


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_premultiplied_tiff_becomes_straight(convert, tmp_path, dtype):
    peak = np.iinfo(dtype).max
    array = np.broadcast_to((np.array([0.4, 0.2, 0.1, 0.5]) * peak).round().astype(dtype), (8, 8, 4))
    tifffile.imwrite(tmp_path / "a.tif", array, photometric="rgb", extrasamples=["assocalpha"])
    with tifffile.TiffFile(convert(tmp_path / "a.tif")) as result:
        assert result.pages[0].extrasamples == (2,)
        assert np.allclose(result.asarray() / peak, [0.8, 0.4, 0.2, 0.5], atol=0.01)


def test_a_saved_selection_is_not_taken_for_transparency(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", smooth(channels=4), photometric="rgb", extrasamples=["unspecified"])
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), smooth(channels=4)[..., :3])
    assert open_picture(tmp_path / "a.tif").pages[0].metadata.dropped == {"extra channels"}


@pytest.mark.parametrize(
    "options", [{"byteorder": ">"}, {"bigtiff": True}, {"tile": (16, 16)}, {"planarconfig": "separate"}], ids=str
)
def test_tiff_as_scanners_lay_it_out(convert, tmp_path, options):
    array = smooth(dtype=np.uint16)
    stored = array.transpose(2, 0, 1) if "planarconfig" in options else array
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    tifffile.imwrite(tmp_path / "plain.tif", array, photometric="rgb")
    assert np.array_equal(
        tifffile.imread(convert(tmp_path / "a.tif")), tifffile.imread(convert(tmp_path / "plain.tif"))
    )


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "mode, compression",
    [("RGB", name) for name in ("jpeg", "packbits", "lzma", "zstd")]
    + [("YCbCr", "tiff_lzw"), ("YCbCr", "jpeg"), ("LAB", "raw"), ("CMYK", "tiff_lzw")],
)
def test_tiff_in_every_compression_and_colour_space(tmp_path, mode, compression, orientation):
    Image.fromarray(smooth()).convert(mode).save(
        tmp_path / "a.tif", compression=compression, tiffinfo={274: orientation}
    )
    assert np.abs(read_rgb(tmp_path / "a.tif") - np.rot90(smooth(), -(orientation == 6)).astype(int)).mean() < 3


def test_lost_pixels_are_not_passed_off_as_black_or_grey(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", smooth(), rowsperstrip=4)  # its tags come first, so they outlive the cut
    jpeg = save(tmp_path / "a.jpg", smooth(99, 99)).read_bytes()
    for data in ((tmp_path / "a.tif").read_bytes()[:-300], jpeg[:-300] + jpeg[-2:]):
        with pytest.raises(HimambaError, match="cut off"):
            read_pixels(data)


def test_a_jpeg_with_harmless_slips_is_read(tmp_path):
    jpeg = save(tmp_path / "a.jpg").read_bytes()
    scan = jpeg.index(b"\xff\xda")
    for slipped in (jpeg[:scan] + b"junk" + jpeg[scan:], jpeg[: scan + 12] + b"\0" + jpeg[scan + 13 :], jpeg + b"junk"):
        assert np.array_equal(read_pixels(slipped), read_pixels(jpeg))
    assert np.array_equal(read_pixels(jpeg[:-2]), read_pixels(jpeg))
    with pytest.raises(HimambaError, match="cut off"):
        read_pixels(jpeg[:-9])


@pytest.mark.parametrize("big", [False, True])
def test_tiff_keeps_pages_of_every_kind_and_leaves_out_thumbnails(convert, tmp_path, monkeypatch, big):
    monkeypatch.setattr(tiff, "LONGEST_CLASSIC", 0 if big else tiff.LONGEST_CLASSIC)
    pages = [smooth(), smooth(10, 6, 1, np.uint16)[..., 0], smooth(7, 9, 4), np.float32(smooth(8, 8) / 255)]
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for number, page in enumerate(pages):
            file.write(page, photometric="rgb" if page.ndim == 3 else "minisblack", resolution=(100 + number, 50))
            file.write(smooth(4, 4), subfiletype=1)
    with tifffile.TiffFile(convert(tmp_path / "a.tif")) as result:
        assert result.is_bigtiff == big
        for number, (page, kept) in enumerate(zip(pages, result.pages, strict=True)):
            assert (kept.shape, kept.dtype) == ((2 * page.shape[0], 2 * page.shape[1], *page.shape[2:]), page.dtype)
            assert kept.asarray().mean() == pytest.approx(page.mean(), rel=0.01)
            assert kept.resolution == (200 + 2 * number, 100)


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_without_a_profile_looks_as_in_a_browser(tmp_path, suffix):
    Image.new("CMYK", (16, 16), (255, 0, 100, 50)).save(tmp_path / f"a{suffix}")
    assert np.abs(read_rgb(tmp_path / f"a{suffix}")[8, 8] - np.array([0, 205, 125])).max() <= 2


def test_cmyk_with_a_profile_follows_it(convert, tmp_path):
    press = pixels.from_array(smooth()).icc_transform("cmyk").get("icc-profile-data")
    Image.new("CMYK", (16, 16), (255, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=press)
    result = Image.open(convert(tmp_path / "a.jpg"))
    red, green, blue = result.getpixel((8, 8))
    assert red < 30 and 140 < green < 185 and 205 < blue < 245  # printer's cyan, far from the screen's
    assert "icc_profile" not in result.info


def animation(path, delays, plays):
    """As APNG, by hand, since Pillow merges frames that repeat. The second frame repeats the first."""
    frames = [
        np.dstack([smooth(seed=max(n - 1, 0)) // 64 * 64, np.full((24, 32), 255, np.uint8)]) for n in range(len(delays))
    ]
    for number, frame in enumerate(frames):
        frame[:8, 4 * max(number, 1) :][:, :8, 3] = 0
    body, sequence = b"", iter(range(99))
    for number, (frame, delay) in enumerate(zip(frames, delays, strict=True)):
        body += png_chunk(b"fcTL", struct.pack(">5I2H2B", next(sequence), 32, 24, 0, 0, delay, 1000, 0, 0))
        packed = png_bytes(frame)[41:-16]
        body += png_chunk(b"fdAT", next(sequence).to_bytes(4) + packed) if number else png_chunk(b"IDAT", packed)
    start = png_bytes(frames[0])[:33] + png_chunk(b"acTL", struct.pack(">II", len(frames), plays))
    path.write_bytes(start + body + png_chunk(b"IEND", b""))
    return path


@pytest.mark.parametrize("suffix", ANIMATED)
@pytest.mark.parametrize("plays", [0, 1, 3])
def test_animations_keep_frames_delays_and_loops(convert, tmp_path, suffix, plays):
    delays = [10, 70, 1230, 20]
    source = animation(tmp_path / "a.png", delays, plays)
    once = convert(source, suffix, scale=1).rename(tmp_path / f"once{suffix}")
    twice = convert(once)
    loop = {".gif": {0: 0, 1: None, 3: 2}[plays], ".avif": None}.get(suffix, plays)  # GIF counts repeats
    assert timing(once) == timing(twice) == (delays, loop)
    assert open_picture(twice).pages[0].plays == plays
    for frame, kept in zip(by_pillow(convert(source, scale=1)), by_pillow(once), strict=True):
        assert levels_apart(frame, kept) < (6 if suffix == ".gif" else 1)


@pytest.mark.parametrize("disposal", [0, 1, 2])
@pytest.mark.parametrize("blend", [0, 1])
def test_apng_frames_are_composed_as_ffmpeg_composes_them(tmp_path, disposal, blend):
    frames = [np.zeros((12, 12, 4), np.uint8) for _ in range(4)]
    for number, frame in enumerate(frames):
        frame[number : number + 5, 2 * number : 2 * number + 4] = (60 * number, 200, 9, 255)
    others = [Image.fromarray(frame) for frame in frames[1:]]
    path = save(tmp_path / "a.png", frames[0], save_all=True, append_images=others, disposal=disposal, blend=blend)
    with av.open(str(path)) as container:
        for ours, theirs in zip(decode_frames(open_picture(path), 0, "a"), container.decode(video=0), strict=True):
            assert levels_apart(ours.numpy() / 255, theirs.to_ndarray(format="rgba") / 255) == 0


def test_a_picture_too_large_for_memory_gives_the_same_result(convert, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[274] = 6
    source = save(tmp_path / "a.png", exif=exif)
    expected = by_ffmpeg(convert(source))
    monkeypatch.setattr(pixels, "IN_MEMORY_BYTES", 0)
    assert np.array_equal(by_ffmpeg(convert(source)), expected)


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_cut_off_file_is_refused_in_one_line(format):
    noise = np.random.default_rng(0).integers(0, 255, (48, 48, 3), np.uint8)
    data = encoded(format.suffixes[0], noise, quality=format.quality)
    assert identify(data[:64]) is format
    for share in (0.02, 0.3, 0.7, 0.93):
        with pytest.raises(HimambaError, match=r"^the picture: [^\n]*(cut off|not a picture)[^\n]*$"):
            read_pixels(data[: int(len(data) * share)])


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_damaged_header_gives_a_picture_or_one_line(format):
    data, rng = encoded(format.suffixes[0], smooth(), quality=format.quality), np.random.default_rng(0)
    for _ in range(40):
        damaged = bytearray(data)
        damaged[rng.integers(len(data[:300])) * rng.choice([-1, 1])] = rng.integers(256)
        try:
            if open_picture(bytes(damaged)).pages[0].pixels < 10**6:
                assert read_rgb(bytes(damaged)).shape[2] == 3
        except HimambaError as error:
            assert "\n" not in str(error)


def test_rgb_for_scoring_and_training_shows_no_hidden_colour():
    array = np.uint8([[[255, 0, 9, 0], [255, 0, 9, 255], [228, 28, 128, 51]]])
    assert read_rgb(png_bytes(array)).tolist() == [[[128, 128, 128], [255, 0, 9], [148, 108, 128]]]


@pytest.mark.parametrize("mode, compression", [("RGB", "lzma"), ("YCbCr", "raw")])
def test_every_page_of_a_rarer_tiff_is_read(convert, tmp_path, mode, compression):
    first, second = (Image.fromarray(smooth(seed=seed)).convert(mode) for seed in (0, 1))
    first.save(tmp_path / "a.tif", compression=compression, save_all=True, append_images=[second])
    for seed, page in zip((0, 1), by_pillow(convert(tmp_path / "a.tif", scale=1)), strict=True):
        assert levels_apart(page, as_rgba(smooth(seed=seed)) / 255) < 3


def test_a_gif_loses_no_frame_to_a_stray_byte(convert, tmp_path):
    others = [Image.fromarray(smooth(seed=seed)) for seed in (1, 2)]
    path = save(tmp_path / "a.gif", save_all=True, append_images=others, duration=[50, 60, 70])
    start, control, end = path.read_bytes().rpartition(b"\x21\xf9\x04")
    path.write_bytes(start + b"\0" + control + end)
    assert timing(convert(path))[0] == [50, 60, 70]
    with pytest.raises(HimambaError, match="damaged"):
        read_pixels(start + b"\7" + control + end)


def test_a_bmp_whose_fourth_byte_is_all_zeros_is_not_invisible():
    assert np.array_equal(read_pixels(encoded("bmp", np.dstack([smooth(), np.zeros((24, 32), np.uint8)]))), smooth())


def test_an_animation_of_one_frame_goes_to_avif(convert, tmp_path):
    assert len(by_pillow(convert(animation(tmp_path / "a.png", [10], plays=1), ".avif"))) == 1


def test_a_deep_avif_animation_gives_up_its_depth_only_when_told(convert, tmp_path):
    with ordinary_priority(), av.open(str(tmp_path / "a.avif"), "w") as container:
        stream = container.add_stream("libsvtav1", rate=10, width=64, height=64, pix_fmt="yuv420p10le")
        frames = [av.VideoFrame.from_ndarray(smooth(64, 64, seed=seed), format="rgb24") for seed in range(3)]
        for frame in (*frames, None):
            container.mux(stream.encode(frame))
    with pytest.raises(HimambaError, match=r"10-bit AVIF animation.*--depth 8"):
        convert(tmp_path / "a.avif")
    output = convert(tmp_path / "a.avif", depth=8, scale=1)
    assert timing(output)[0] == [100] * 3
    assert levels_apart(by_pillow(output)[2], by_pillow(tmp_path / "a.avif")[2]) < 3


def test_a_full_temporary_folder_is_not_taken_for_damage(monkeypatch):
    monkeypatch.setattr(pixels, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(HimambaError, match="TMPDIR"):
        read_pixels(png_bytes(smooth()))


@pytest.mark.parametrize("lengths", [[600] * 2, [5000]])
def test_text_that_unpacks_without_end_is_refused(monkeypatch, lengths):
    monkeypatch.setattr(png, "MOST_TEXT", 1000)
    with pytest.raises(HimambaError, match="of text"):
        open_picture(png_bytes(smooth(), *((b"zTXt", b"a\0\0" + zlib.compress(bytes(n))) for n in lengths)))


def test_a_rarer_tiff_past_pillows_limit_is_refused_in_one_line(tmp_path, monkeypatch):
    path = save(tmp_path / "a.tif", compression="lzma")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(HimambaError, match="too large"):
        read_pixels(path)


@settings(max_examples=15)
@given(arrays(np.uint8, (4, 3, 5), elements=st.integers(0, 2)), st.booleans())
@example(np.array([1, 0, 2, 2]).repeat(15).reshape(4, 3, 5), False)
def test_each_frame_of_a_gif_is_shown_whatever_stays_or_turns_transparent(indices, grey):
    frames = np.array([[0, 0, 0, 0], [255, 255, 255, 255], [80, 80, 80, 255]], np.uint8)[indices]
    file, page = io.BytesIO(), Page((3, 5), delays=(40,) * 4)
    gif.write(file, outputs.Output([page], outputs.Rows(frames[..., 2:] if grey else frames), None, b"stamp"))
    shown = np.stack([pixels.to_array(frame) for frame in decode_frames(open_picture(file.getvalue()), 0, "")])
    assert np.array_equal(shown if shown.shape[3] == 3 else shown * (shown[..., 3:] > 0), frames[..., : shown.shape[3]])
    assert shown.shape[3] == 4 or indices.all()
