import os
import re
import struct
import sys

import films
import numpy as np
import pytest
from films import FAST_H264, PATTERN, ffmpeg, make

from himamba_cli.engine import Engine
from himamba_cli.video import encoding

BARS = "-f lavfi -i smptebars=s=224x96:r=25:d=0.12"
HDR10 = (
    "-vf format=yuv420p10,setparams=colorspace=bt2020nc:color_primaries=bt2020:color_trc=smpte2084"
    " -c:v libx265 -preset ultrafast -x265-params"
    " master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=1000,400"
)


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    return make(tmp_path_factory.mktemp("bars") / "bars.mkv", BARS, FAST_H264, "-qp 0")


def assert_same_colours(source, output, size=(96, 224), decoder=""):
    errors = films.flat_colour_errors(films.pictures(source, size), films.pictures(output, size, decoder=decoder))
    assert len(errors) > 100 and errors.max() <= 2


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [
        ("h264", ".mp4"),
        ("hevc", ".mp4"),
        ("hevc", ".ts"),
        ("av1", ".webm"),
        ("vp9", ".mp4"),
        ("prores", ".mov"),
        ("ffv1", ".mkv"),
    ],
)
def test_each_codec_keeps_colours_and_tags_untagged_sd(video, bars, tmp_path, codec, suffix):
    output = video(bars, "--codec", codec, "-o", tmp_path / f"out{suffix}").path
    assert re.search(rf"Video: {codec}.*\(tv, (smpte170m|bt470bg).*448x192", films.info(output))
    assert_same_colours(bars, output)
    films.assert_same_times(bars, output)


def test_untagged_sd_is_tagged_and_untagged_hd_is_not(video, tmp_path):
    pal = make(tmp_path / "pal.mp4", "-f lavfi -i testsrc2=s=32x576:d=0.04", FAST_H264)
    assert "smpte170m/bt470bg/bt709" in films.info(video(pal).path)
    wide = make(tmp_path / "hd.mp4", "-f lavfi -i testsrc2=s=1280x16:d=0.04", FAST_H264)
    assert "(tv, progressive)" in films.info(video(wide).path)


@pytest.mark.parametrize("format", ["yuv422p", "yuv444p10le", "yuvj420p"])
def test_crf_0_keeps_the_pixel_format(video, tmp_path, format):
    source = make(tmp_path / "a.mp4", BARS, FAST_H264, f"-pix_fmt {format}")
    output = video(source, "--codec", "h264", "--crf", "0").path
    assert re.search(rf"High 4:4:4 Predictive.* {format}\(", films.info(output))
    assert films.frames(output)[0][2] == films.frames(video(source, "--codec", "ffv1").path)[0][2]


@pytest.mark.parametrize("arguments", [("--crf", "1"), ("--crf", "0"), ("--codec", "ffv1")])
def test_rgb_screen_recordings(video, tmp_path, arguments):
    source = make(tmp_path / "a.mkv", BARS, "-c:v libx264rgb -qp 0")
    output = video(source, *arguments).path
    assert ("yuv420p(tv, bt709" in films.info(output)) == ("1" in arguments)
    assert_same_colours(source, output)


@pytest.mark.parametrize(
    ("name", "stored", "codec"),
    [
        ("a.mov", "-c:v prores_ks -pix_fmt yuva444p10", "prores"),
        ("a.webm", "-pix_fmt yuva420p", "vp9"),
        ("a.mkv", "-c:v png", "vp9"),
    ],
)
def test_transparency_is_kept(video, tmp_path, name, stored, codec):
    source = make(tmp_path / name, BARS, "-vf format=rgba,colorchannelmixer=aa=0.4", stored)
    output = video(source).path
    assert f"Video: {codec}" in films.info(output)
    alpha = films.pictures(output, (8, 8), decoder="-c:v libvpx-vp9" * (codec == "vp9"))[..., 3]
    assert np.abs(alpha - 102.0).max() <= 2
    assert "transparency" in video(source, "--codec", "h264", status=1).err


def test_an_unused_alpha_channel_is_no_obstacle(video, tmp_path):
    output = video(make(tmp_path / "a.gif", BARS)).path
    assert output.suffix == ".mp4" and "Video: h264" in films.info(output)


def test_whiter_than_white_and_blacker_than_black_are_kept(video, tmp_path):
    levels = "-f lavfi -i nullsrc=s=64x16:d=0.04,geq=lum=if(lt(X\\,32)\\,5\\,250):cb=128:cr=128"
    output = video(make(tmp_path / "a.mkv", levels, "-c:v ffv1"), "--codec", "ffv1").path
    row = ffmpeg("-i", output, "-f rawvideo -").stdout[:128]
    assert set(row[:60]) == {5} and set(row[68:]) == {250}


@pytest.mark.parametrize("codec", [(), ("--codec", "av1"), ("--codec", "h264")])
def test_hdr10_in_the_stream_is_kept(video, tmp_path, codec):
    output = video(make(tmp_path / "a.mkv", PATTERN, "-frames 2", HDR10), *codec).path
    shown = ffmpeg("-i", output, "-vf showinfo -f null -").stderr.decode()
    for fact in (
        "p10le(tv, bt2020nc/bt2020/smpte2084",
        "r(0.6800,0.3200)",
        "max_luminance=1000.0",
        "MaxCLL=1000, MaxFALL=400",
    ):
        assert fact in shown


@pytest.mark.parametrize(
    ("codec", "suffix"), [("h264", ".mp4"), ("hevc", ".mkv"), ("av1", ".mp4"), ("prores", ".mov"), ("ffv1", ".mkv")]
)
def test_hdr10_and_stereo_in_the_container_are_kept(video, tmp_path, codec, suffix):
    first = make(tmp_path / "a.mkv", PATTERN, "-frames 2", HDR10)
    source = make(tmp_path / "b.mkv", "-i", first, "-c:v libx264 -metadata:s:v stereo_mode=left_right")
    output = video(source, "--codec", codec, "-o", tmp_path / f"out{suffix}").path
    for fact in (f"Video: {codec}", "192x128", "r(0.6800,0.3200)", "MaxCLL=1000"):
        assert fact in films.info(output)
    assert {".mp4": b"st3d" in output.read_bytes(), ".mkv": "side by side" in films.info(output), ".mov": True}[suffix]
    assert np.abs(films.pictures(output, (16, 24)) - films.pictures(source, (16, 24)).astype(int)).mean() < 5


@pytest.mark.parametrize("profile", [5, 8])
def test_dolby_vision(video, tmp_path, profile):
    source = make(tmp_path / "a.mp4", PATTERN, "-frames 2", HDR10)
    data = source.read_bytes()
    at = data.index(b"btrt")
    source.write_bytes(data[:at] + b"dvvC" + struct.pack(">BBHB7x", 1, 0, profile << 9 | 13, 16) + data[at + 16 :])
    assert "DOVI" in films.info(source)
    result = video(source, "-o", tmp_path / "out.mkv", status=int(profile == 5))
    assert "Dolby Vision" in result.err
    assert profile == 5 or ("DOVI" not in films.info(result.path) and "smpte2084" in films.info(result.path))


@pytest.mark.parametrize(
    ("arguments", "name", "shape"),
    [
        (("-s", "3"), "a_x3.mkv", "292x196"),
        (("-s", "1.5", "--codec", "ffv1"), "a_x1.5.mkv", "146x98"),
        (("--height", "130"), "a_194x130.mkv", "194x130"),
        (("--width", "194", "--height", "260"), "a_194x260.mkv", "194x260 [SAR 2:1 DAR 97:65]"),
    ],
)
def test_sizes_of_an_odd_film(video, tmp_path, arguments, name, shape):
    source = make(tmp_path / "a.mkv", PATTERN, "-frames 2 -vf scale=97:65,setsar=1 -c:v ffv1")
    assert video(source, *arguments).path.name == name
    assert shape in films.info(tmp_path / name)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_rotation_is_kept_and_width_is_as_shown(video, clip, tmp_path, suffix):
    source = make(tmp_path / "a.mp4", "-display_rotation 90 -i", clip, "-c copy")
    described = films.info(video(source, "--width", "128", "-o", tmp_path / f"out{suffix}").path)
    assert "192x128" in described and "rotation of 90" in described


@pytest.mark.parametrize(("codec", "suffix"), [("h264", ".mkv"), ("ffv1", ".mkv"), ("vp9", ".webm"), ("av1", ".mp4")])
def test_the_picture_keeps_its_shape(video, tmp_path, codec, suffix):
    source = make(tmp_path / "a.mkv", PATTERN, FAST_H264, "-frames 2 -aspect 2:1")
    output = video(source, "--codec", codec, "-o", tmp_path / f"out{suffix}").path
    shown = ffmpeg("-i", output, "-vf showinfo -f null -").stderr.decode()
    assert re.search("sar:4/3 s:192x128|sar:[01]/1 s:256x128", shown)


def test_hevc_above_what_h264_decoders_take(video, clip, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "LARGEST_FOR_H264", (190, 10**6))
    assert re.search("hevc.*hvc1", films.info(video(clip, "-o", tmp_path).path))


def test_encoder_options_are_passed_on_or_refused(video, clip, tmp_path):
    output = video(
        clip, "-o", tmp_path / "a.mp4", "-x", "tune=animation", "-x", "x264-params=ref=1", "--crf", "30"
    ).path
    assert re.search(rb" ref=1 .* psy_rd=0.40.* crf=30", output.read_bytes())
    assert "no such option" in video(clip, "-o", tmp_path, "-x", "prest=slow", status=2).err
    assert "libx264 cannot" in video(clip, "-o", tmp_path, "-x", "preset=slw", status=1).err
    for codec, option in [("h264", "x264-params"), ("hevc", "x265-params"), ("av1", "svtav1-params")]:
        assert "tpyo" in video(clip, "-o", tmp_path, "--codec", codec, "-x", f"{option}=tpyo=1", status=2).err
    assert "0 to 51" in video(clip, "-o", tmp_path, "--crf", "52", status=2).err


def test_prores_goes_into_mov_and_av1_refuses_a_speck(video, clip, tmp_path):
    assert video(clip, "-o", tmp_path, "--codec", "prores").path.suffix == ".mov"
    assert "8 pixels" in video(clip, "-o", tmp_path, "--codec", "av1", "-s", "0.05", status=1).err


@pytest.mark.parametrize(("format", "precise"), [("yuv420p10", False), ("yuv420p12", True)])
def test_full_precision_is_asked_for_only_above_10_bits(video, tmp_path, monkeypatch, format, precise):
    asked, real = set(), Engine.frames
    monkeypatch.setattr(Engine, "frames", lambda *given, precise, **_: asked.add(precise) or real(*given))
    video(make(tmp_path / "a.mkv", PATTERN, f"-frames 1 -c:v ffv1 -pix_fmt {format}"), "--codec", "ffv1")
    assert asked == {precise}


def test_nvenc_gives_way_when_it_does_not_open(video, clip, tmp_path):
    result = video(clip, "-o", tmp_path, "--codec", "h264_nvenc", "--crf", "20")
    assert ("does not open" in result.err) == (b"x264" in result.path.read_bytes())


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root is given real-time priority")
@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_av1_leaves_no_thread_at_real_time_priority(video, clip, tmp_path, suffix):
    video(clip, "-o", tmp_path / f"out{suffix}", "--codec", "av1")
    assert os.SCHED_FIFO not in {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}
