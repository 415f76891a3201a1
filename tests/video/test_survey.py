"""Input that must be refused."""

import random
import shutil
import socket
from pathlib import Path

import films
import pytest
from films import FAST_H264, PATTERN, TONE, make

from himamba_cli.video.source import probe

LONGER = "-f lavfi -i testsrc2=s=96x64:d=2,noise=alls=20:allf=t -f lavfi -i sine=d=2"


def assert_refused(video, source, cause):
    before = set(source.parent.iterdir())
    message = video(source, status=1).err
    assert source.name in message and cause in message
    assert set(source.parent.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", ""),
        ("a.mp4", "-movflags faststart"),
        ("a.mp4", "-movflags frag_keyframe+empty_moov -g 10"),
        ("a.mkv", ""),
        ("a.mkv", "-live 1"),
        ("a.avi", ""),
        ("a.flv", "-ar 44100"),
        ("a.ts", ""),
        ("a.vob", "-c:v mpeg2video"),
        ("a.ogv", "-c:v libtheora"),
        ("a.wmv", "-c:v wmv2"),
        ("a.mxf", "-c:v mpeg2video -ar 48000"),
    ],
)
def test_a_cut_off_file(video, tmp_path, name, options):
    source = make(tmp_path / name, LONGER, FAST_H264, options)
    data = source.read_bytes()
    source.write_bytes(data[: len(data) * 2 // 3 + 301])
    assert_refused(video, source, "cut off")
    if name != "a.mp4" or options:
        result = video(source, "--salvage")
        assert "cut off" in result.err and 10 < len(films.frames(result.path)) < 45


@pytest.mark.parametrize(("name", "marker"), [("a.mkv", b"\x1f\x43\xb6\x75"), ("a.avi", b"00dc")])
def test_a_file_cut_off_between_two_frames(video, tmp_path, name, marker):
    source = make(tmp_path / name, LONGER, FAST_H264, "-g 10")
    data = source.read_bytes()
    source.write_bytes(data[: data.index(marker, len(data) * 3 // 4)])
    assert_refused(video, source, "cut off")


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.mp4", "libx265"), ("a.ts", "mpeg2video"), ("a.avi", "mpeg4")],
)
@pytest.mark.parametrize("noise", [False, True])
def test_a_file_with_a_hole(video, tmp_path, name, codec, noise):
    source = make(tmp_path / name, LONGER, f"-c:v {codec} -preset ultrafast -g 10")
    data = bytearray(source.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = random.Random(0).randbytes(4096) if noise else bytes(4096)
    source.write_bytes(data)
    assert_refused(video, source, "damaged")
    assert len(films.frames(video(source, "--salvage").path)) > 25


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("a.wmv", "-c:v wmv2", 4096),
        ("a.vob", "-c:v mpeg2video", 30_000),
        ("a.flv", FAST_H264, 9024),
        ("a.m2ts", FAST_H264, 9024),
        ("a.ts", FAST_H264, 70_000),
        ("a.mp4", f"{FAST_H264} -g 5 -movflags frag_keyframe+empty_moov", 30_000),
        ("a.mxf", "-ar 48000", 9024),
        ("a.avi", "", None),
        ("a.mov", "-c:v mpeg2video -movflags faststart", None),
    ],
)
def test_a_download_with_a_blank_piece_or_end(video, tmp_path, name, options, length):
    source = make(tmp_path / name, LONGER, options)
    data = source.read_bytes()
    assert probe(source).survey.fault is None
    for at, blank in [(len(data) // 4, len(data)), *[(len(data) // 2, length)] * bool(length)]:
        source.write_bytes((data[:at] + bytes(blank) + data[at + blank :])[: len(data)])
        assert_refused(video, source, "--salvage")
    assert len(films.frames(video(source, "--salvage").path)) > 2


def test_a_wrong_checksum_in_ogg(video, tmp_path):
    source = make(tmp_path / "a.ogv", "-f lavfi -i testsrc2=s=32x32:d=20 -f lavfi -i sine=d=20 -c:v libtheora")
    data = source.read_bytes()
    source.write_bytes(data[: len(data) // 2] + bytes(100) + data[len(data) // 2 + 100 :])
    assert_refused(video, source, "damaged")


def test_padding_after_the_end_of_a_video_cd_is_no_damage(tmp_path):
    source = make(tmp_path / "a.mpg", PATTERN, TONE, "-f vcd")
    source.write_bytes(source.read_bytes() + b"\0\0\1\xb9" + bytes(10_000))
    assert probe(source).survey.fault is None


def test_files_that_are_not_films(video, tmp_path):
    cover = make(tmp_path / "cover.png", PATTERN, "-frames 1")
    assert_refused(video, cover, "picture")
    assert_refused(video, make(tmp_path / "song.mp3", TONE, "-i", cover, "-map 0 -map 1 -c:v copy"), "no video")
    for name, content, cause in [
        ("empty.mp4", b"", "empty"),
        ("page.mp4", b"<html>" * 99, "not a video"),
        ("a.txt", b"hi\n" * 99, "not a video"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert_refused(video, tmp_path / name, cause)
    assert_refused(video, tmp_path / "missing.mp4", "no such file")


def test_playlists_open_nothing(video, clip, tmp_path):
    shutil.copy(clip, tmp_path / "clip.mp4")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for name, text in [
            ("a.m3u8", playlist),
            ("a.mp4", playlist),
            ("b.mp4", "ffconcat version 1.0\nfile clip.mp4\n"),
        ]:
            (tmp_path / name).write_text(text)
            assert_refused(video, tmp_path / name, "not a video")
        assert "no such file" in video(url, status=1).err
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("name", ["concat:a|b.mp4", "pipe:0.mp4", "take %d [red]; 'x'.MP4", "caf\udce9.mp4"])
def test_a_name_is_only_a_name(video, clip, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    source = Path(shutil.copy(clip, name))
    video(source)
    assert set(Path().iterdir()) == {source, source.with_stem(f"{source.stem}_x2")}
