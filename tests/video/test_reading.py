import re
from itertools import islice

import av
import films
import numpy as np
import pytest
from films import FAST_H264, PATTERN, ffmpeg, make

from himamba_cli.video import pixels
from himamba_cli.video.reading import entry_point, frames, read_rgb_frames
from himamba_cli.video.source import probe

LONG = "-f lavfi -i testsrc2=s=96x64:r=25:d=4"
PICTURE_EXTENSION = re.compile(rb"\x00\x00\x01\xb5[\x80-\x8f]....", re.DOTALL)


def assert_as_ffmpeg_shows_it(path, siting="left"):
    ours = np.stack(list(read_rgb_frames(path)))
    theirs = films.pictures(path, ours.shape[1:3], siting=siting)[..., :3]
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs.astype(int)).mean() < 2


@pytest.mark.parametrize("turn", ["90", "180", "270", "0 -display_hflip", "90 -display_hflip"])
def test_frames_are_upright(tmp_path, turn):
    clip = make(tmp_path / "plain.mp4", PATTERN, FAST_H264, "-frames 1 -pix_fmt yuv444p")
    assert_as_ffmpeg_shows_it(make(tmp_path / "a.mp4", f"-display_rotation {turn} -i", clip, "-c copy"))


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("a.avi", "-c:v mjpeg"),
        ("a.avi", "-c:v rawvideo -pix_fmt bgr24"),
        ("a.avi", "-c:v rawvideo -pix_fmt yuyv422"),
        ("a.mkv", "-c:v ffv1 -pix_fmt gray"),
        ("a.mov", "-c:v qtrle"),
        ("a.gif", ""),
        ("a.mp4", f"{FAST_H264} -vf scale=out_color_matrix=bt709:out_range=pc"),
        ("a.mp4", f"{FAST_H264} -vf scale=out_color_matrix=bt2020,format=yuv422p10"),
    ],
)
def test_colours_agree_with_ffmpeg(tmp_path, name, encoding):
    assert_as_ffmpeg_shows_it(make(tmp_path / name, PATTERN, encoding), "center" if "mjpeg" in encoding else "left")


def test_chroma_siting_is_read(tmp_path):
    path = make(tmp_path / "a.mp4", PATTERN, "-vf scale=out_chroma_loc=topleft", FAST_H264)
    assert probe(path).coding.siting == "topleft"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("a.mp4", "-c:v libx264 -preset veryfast -x264-params open-gop=1:keyint=12"),
        ("a.mkv", "-c:v libx265 -preset ultrafast -x265-params keyint=12:min-keyint=12"),
        ("a.ts", "-c:v libx264 -preset veryfast -x264-params open-gop=1:keyint=12"),
        ("a.m2ts", "-vf setfield=tff -c:v mpeg2video -bf 2 -flags +ildct"),
        ("a.mp4", "-c:v libx264 -preset veryfast -x264-params intra-refresh=1:keyint=12"),
    ],
)
def test_seeking_gives_the_frames_of_an_unbroken_decode(tmp_path, name, encoding):
    source = probe(make(tmp_path / name, LONG, encoding))

    def seen(frame):
        return frame.start, frame.end, pixels.planes_of(frame.picture)[0].tobytes()

    whole = [seen(frame) for frame in frames(source)]
    for number in (37, 47, 48, 60, 95):
        time = whole[number][0]
        later = (seen(frame) for frame in frames(source, time, lead=3) if frame.start >= whole[number - 3][0])
        assert list(islice(later, 8)) == whole[number - 3 : number + 5]
    assert entry_point(source, time, 3) is not None


def soft_telecined(folder):
    """As on an NTSC film DVD: 24 progressive frames a second, flagged to last three and two fields in turn."""
    plain = make(folder / "film.m2v", "-f lavfi -i testsrc2=s=96x64:r=30000/1001 -frames 24 -bf 2 -sc_threshold 1e9")
    data = bytearray(plain.read_bytes())
    for header in re.finditer(rb"\x00\x00\x01\xb5[\x10-\x1f]", data):
        data[header.end()] &= ~0x08  # not a progressive sequence
    shown = [time for time, *_ in films.listing(plain, "-fflags +genpts -c copy", decoder="-fflags +genpts")[0]]
    for header, time in zip(PICTURE_EXTENSION.finditer(bytes(data)), shown, strict=True):
        top_first, repeat = [(1, 1), (0, 0), (0, 1), (1, 0)][sorted(shown).index(time) % 4]
        data[header.start() + 7] = data[header.start() + 7] & 0x7D | top_first << 7 | repeat << 1
    plain.write_bytes(data)
    return plain


@pytest.mark.parametrize("suffix", [".vob", ".mkv"])
def test_soft_telecine_becomes_even_film_frames(video, tmp_path, suffix):
    disc = make(tmp_path / f"disc{suffix}", "-fflags +genpts -i", soft_telecined(tmp_path), "-c copy")
    assert np.ptp(np.diff([time for time, *_ in films.frames(disc)])) > 0.015
    gaps = np.diff([time for time, *_ in films.frames(video(disc).path)])
    assert len(gaps) == 23
    assert np.abs(gaps[:-1] - 1001 / 24000).max() < 0.0015


@pytest.mark.parametrize(
    ("name", "order", "encoding"),
    [
        ("a.ts", "tff", "-c:v libx264 -flags +ildct -crf 5"),
        ("a.mov", "bff", "-c:v v210"),
        ("a.mkv", "bff", "-c:v ffv1"),
    ],
)
def test_each_field_becomes_a_frame_in_the_right_order(video, tmp_path, name, order, encoding):
    brightening = "-f lavfi -i nullsrc=s=96x64:r=50:d=0.24,geq=lum=30+15*N:cb=128:cr=128"
    source = make(tmp_path / name, brightening, f"-vf interlace=scan={order}:lowpass=0", encoding)
    output = video(source).path
    assert np.allclose(np.diff([time for time, *_ in films.frames(output)]), 0.02, atol=0.001)
    assert (np.diff(films.pictures(output, (4, 4)).mean((1, 2, 3))) > 5).tolist() == [True] * 11
    assert "progressive" in films.info(output)


def camcorder_stream(fields):
    """H.264 in which each field is a picture of its own, which x264 cannot write. Field n is flat at 30 + 15 n."""

    def ue(number):
        return f"{number + 1:b}".zfill(2 * (number + 1).bit_length() - 1)

    def padded(bits):
        return int(bits + "0" * (-len(bits) % 8), 2).to_bytes((len(bits) + 7) // 8)

    def unit(kind, body):
        return b"\0\0\0\1" + bytes([0x60 | kind]) + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", body)

    timing = "1" + "0000" + "1" + f"{1:032b}{50:032b}" + "1" + "0000"
    sequence = b"\x4d\0\x1e" + padded(ue(0) * 2 + ue(2) + ue(1) + "0" + ue(0) * 2 + "0010" + timing + "1")
    stream = unit(7, sequence) + unit(8, padded("11" + "00" + "111" + "000" + "111" + "000" + "1"))
    for n in range(fields):
        header = ue(0) + ue(7) + ue(0) + f"{n // 2:04b}1{n % 2}" + ("0" if n else ue(0) + "00") + ue(0)
        stream += unit(1 if n else 5, padded(header + ue(25)) + bytes([30 + 15 * n] * 256 + [128] * 128) + b"\x80")
    return stream


def test_a_camcorder_that_stores_each_field_apart(video, tmp_path):
    (tmp_path / "a.h264").write_bytes(camcorder_stream(12))
    source = make(tmp_path / "a.mts", "-i", tmp_path / "a.h264", "-c copy -bsf setts=ts=N/50/TB")
    assert (probe(source).frame_count, probe(source).rate) == (12, 25)
    output = video(source).path
    assert np.allclose(np.diff([time for time, *_ in films.frames(output)]), [0.02] * 11, atol=0.001)
    assert (np.diff(films.pictures(output, (4, 4)).mean((1, 2, 3))) > 5).all()


@pytest.mark.parametrize("codec", ["libx264 -x264-params open-gop=1", "libx265", "mpeg2video -bf 2"])
def test_a_film_cut_inside_an_open_group_of_pictures(video, tmp_path, codec):
    whole = make(tmp_path / "whole.mkv", LONG, f"-t 2 -g 14 -preset veryfast -c:v {codec}")
    source = make(tmp_path / "a.mkv", "-ss 1.3 -i", whole, "-c copy")
    films.assert_same_times(source, video(source).path)


def test_teletext_stays_in_a_broadcast_recording(video, tmp_path):
    page = b"\x10" + (b"\x02\x2c" + b"page" * 11) * 3
    with av.open(make(tmp_path / "plain.ts", PATTERN)) as old, av.open(tmp_path / "a.ts", "w") as new:
        picture, teletext = new.add_stream_from_template(old.streams[0]), new.add_mux_stream("dvb_teletext")
        for packet in filter(lambda packet: packet.size, old.demux()):
            text = av.Packet(page)
            text.stream, text.time_base, text.pts, text.dts = teletext, packet.time_base, packet.pts, packet.pts
            packet.stream = picture
            new.mux([packet, text])
    output = video(tmp_path / "a.ts").path
    assert "dvb_teletext" in films.info(output)
    assert output.read_bytes().count(page[:46]) == 10
    assert "dvb_teletext); .m2ts can" in video(tmp_path / "a.ts", "-o", tmp_path / "a.mkv", status=1).err


def test_closed_captions_stay_in_the_picture_stream(video, tmp_path):
    plain = make(tmp_path / "a.m2v", PATTERN)
    captions = iter(b"\x00\x00\x01\xb2GA94\x03\x41\xff\xfc%c%c\xff" % (65 + n, 97 + n) for n in range(10))
    plain.write_bytes(PICTURE_EXTENSION.sub(lambda header: header[0] + next(captions), plain.read_bytes()))
    source = make(tmp_path / "a.ts", "-fflags +genpts -i", plain, "-c copy")
    stored = video(source).path.read_bytes()
    assert all(b"\xfc%c%c" % (65 + n, 97 + n) in stored for n in range(10))


def joined_recordings(folder, *sizes):
    parts = [
        make(folder / f"{n}.ts", f"-f lavfi -i color=white:s={size}:d=0.4 -f lavfi -i sine=d=0.4", FAST_H264)
        for n, size in enumerate(sizes)
    ]
    (folder / "all.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    return folder / "all.ts"


def test_joined_recordings_of_different_sizes_play_on(video, tmp_path):
    output = video(joined_recordings(tmp_path, "48x32", "96x64", "32x64"), "-o", tmp_path / "out.mp4").path
    times = [time for time, *_ in films.frames(output)]
    assert len(times) == 30 and 0.039 < np.diff(times).min() <= np.diff(times).max() < 0.08
    assert films.copied_streams(output)[0][-1][0] == pytest.approx(times[-1], abs=0.1)
    assert "192x128" in films.info(output)
    shown = films.pictures(output, (8, 12))[..., 0]
    assert shown[:20].min() > 250 and shown[20:, :, 5:7].min() > 250 and shown[20:, :, :3].max() < 5


def test_a_picture_held_while_the_sound_goes_on_is_no_join(video, tmp_path):
    held = "-vf select=not(between(t\\,3\\,15)) -fps_mode passthrough"
    source = make(tmp_path / "a.ts", "-f lavfi -i testsrc2=s=32x32:r=1:d=18 -f lavfi -i sine=d=18", held, FAST_H264)
    shown = films.frames(video(source, "-o", tmp_path / "out.mkv").path)
    assert np.allclose(np.diff([time for time, *_ in shown]), [1, 1, 14, 1], atol=0.001)


def test_a_recording_that_begins_between_keyframes(video, tmp_path):
    whole = make(tmp_path / "whole.ts", LONG, "-t 2 -c:v libx264 -preset veryfast -g 12").read_bytes()
    (tmp_path / "a.ts").write_bytes(whole[len(whole) // 188 // 3 * 188 :])
    assert len(films.frames(video(tmp_path / "a.ts").path)) == len(films.frames(tmp_path / "a.ts")) > 10


def test_cropping_in_the_container_is_applied(video, clip, tmp_path):
    data = bytearray(make(tmp_path / "a.mkv", "-i", clip, "-c copy -an -aspect 2:1 -write_crc32 0").read_bytes())
    at = data.index(b"\x54\xb0\x81")  # DisplayWidth and DisplayHeight become PixelCropLeft and PixelCropBottom
    data[at : at + 8] = b"\x54\xcc\x81\x10\x54\xaa\x81\x08"
    (tmp_path / "a.mkv").write_bytes(data)
    assert_as_ffmpeg_shows_it(tmp_path / "a.mkv")
    assert "160x112" in films.info(video(tmp_path / "a.mkv").path)


@pytest.mark.parametrize("name", ["a.avi", "a.h264", "a.flv", "a.wmv", "a.mpg", "a.ogv", "a.mxf"])
def test_older_containers_become_ones_that_play(video, tmp_path, name):
    encoding = {"a.avi": "-c:v libxvid -bf 2", "a.mxf": "-ar 48000", "a.flv": "-ar 44100"}.get(name, "")
    source = make(tmp_path / name, PATTERN, films.TONE, encoding)
    output = video(source).path
    times = [time for time, *_ in films.frames(output)]
    assert np.allclose(np.diff(times), [0.04] * (len(films.frames(source)) - 1), atol=0.001)
    assert ffmpeg("-v error -i", output, "-f null -").stderr == b""
    if name != "a.h264":
        old, new = (films.listing(path, "-fps_mode passthrough -enc_time_base:v 1/90000") for path in (source, output))
        assert new[0][0][0] - new[1][0][0] == pytest.approx(old[0][0][0] - old[1][0][0], abs=0.002)
