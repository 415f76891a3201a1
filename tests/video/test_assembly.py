import re
import struct
from fractions import Fraction

import av
import films
import pytest
from films import FAST_H264, PATTERN, TONE, ffmpeg, make

CUES = "1\n00:00:00,040 --> 00:00:00,200\n<i>Grüße</i>\n\n2\n00:00:00,240 --> 00:00:00,360\nsecond\n\n"
CHAPTERS = ";FFMETADATA1\n" + "".join(
    f"[CHAPTER]\nTIMEBASE=1/1000\nSTART={start}\nEND={start + 200}\ntitle=Part {start}\n" for start in (0, 200)
)


@pytest.fixture
def extras(tmp_path):
    (tmp_path / "cues.srt").write_text(CUES)
    (tmp_path / "chapters.txt").write_text(CHAPTERS)
    (tmp_path / "font.ttf").write_bytes(bytes(range(256)) * 9)
    make(tmp_path / "cover.jpg", PATTERN, "-frames 1")
    return tmp_path


def cues(path):
    return re.sub("</?font.*?>|\r", "", ffmpeg("-i", path, "-map 0:s:0 -f srt -").stdout.decode())


def sound(path):
    return ffmpeg("-i", path, "-map 0:a:0 -f s32le -").stdout


def test_a_disc_rip_keeps_everything(video, extras):
    source = make(
        extras / "rip.mkv",
        *(PATTERN, TONE, "-i", extras / "cues.srt", "-i", extras / "chapters.txt"),
        "-map 0 -map 1 -map 1 -map 2 -map_chapters 3",
        *(FAST_H264, "-c:a:0 ac3 -c:a:1 flac -c:s ass -metadata:s:a:1 language=jpn -metadata:s:a:1 title=Commentary"),
        "-disposition:a:0 0 -disposition:a:1 default -disposition:s forced -metadata title=Rip -metadata:s:v BPS=1",
        *("-attach", extras / "font.ttf", "-metadata:s:t:0 mimetype=font/ttf"),
        *("-attach", extras / "cover.jpg", "-metadata:s:t:1 mimetype=image/jpeg"),
    )
    output = video(source).path
    films.assert_same_times(source, output)
    films.assert_streams_copied(source, output)

    def layout(path):
        text = films.info(path)
        return re.findall(
            r"Stream #0:\d(?:\(\w+\))?: \w+: \w+|\((?:default|forced|attached pic)\)|Chapter #.*|title.*|filename.*",
            text,
        )

    assert layout(output) == layout(source)
    assert "BPS" not in films.info(output)
    assert (extras / "font.ttf").read_bytes() in output.read_bytes()
    assert ffmpeg("-i", output, "-c copy -f ass -").stdout == ffmpeg("-i", source, "-c copy -f ass -").stdout

    refusal = video(source, "-o", extras / "out.mp4", status=1).err
    assert "(subtitle, ass)" in refusal and ".mkv can" in refusal
    assert not list(extras.glob("out*"))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_bought_film_keeps_cover_chapters_and_subtitles(video, extras, suffix):
    source = make(
        extras / "a.m4v",
        *(PATTERN, "-i", extras / "cover.jpg", "-i", extras / "cues.srt", "-i", extras / "chapters.txt"),
        "-map 0 -map 1 -map 2 -map_chapters 3",
        "-c:v:1 copy -disposition:v:1 attached_pic -c:s mov_text -metadata artist=Zoë",
    )
    result = video(source, "-o", extras / f"out{suffix}")
    described = films.info(result.path)
    assert all(fact in described for fact in ("attached pic", "Zoë", "Part 200", "start 0.200000, end 0.400000"))
    assert (extras / "cover.jpg").read_bytes() in result.path.read_bytes()
    assert cues(result.path) == CUES
    assert "left out" not in result.err and described.count("Data:") <= 1


def test_dvd_subtitles_that_begin_late_are_found_and_keep_their_place(video, tmp_path):
    film = make(tmp_path / "film.mkv", "-f lavfi -i testsrc2=s=32x32:r=1:d=12 -c:v mpeg2video")
    picture = bytes.fromhex("0020 0008 0003 0003 0000 0008 01 033210 04fff0 05000007000001 0600040006 ff")
    with av.open(film) as old, av.open(tmp_path / "disc.vob", "w") as disc:
        frames, subtitles = disc.add_stream_from_template(old.streams[0]), disc.add_mux_stream("dvd_subtitle")
        cue = av.Packet(picture)
        cue.stream, cue.time_base, cue.pts, cue.dts = subtitles, Fraction(1), 10, 10
        for packet in filter(lambda packet: packet.size, old.demux()):
            packet.stream = frames
            disc.mux(packet)
        disc.mux(cue)
    output = video(tmp_path / "disc.vob").path
    assert output.suffix == ".mkv" and picture in output.read_bytes()
    assert re.search("dvd_subtitle.* 32x32", films.info(output))


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_plain_subtitles_are_converted(video, extras, suffix):
    source = make(extras / "a.mkv", PATTERN, "-i", extras / "cues.srt", FAST_H264, "-c:s srt")
    assert cues(video(source, "-o", extras / f"out{suffix}").path) == CUES


@pytest.mark.parametrize(
    ("name", "codec", "suffix"),
    [
        ("a.mov", "pcm_s24be", ".mov"),
        ("a.mov", "pcm_s16le", ".mp4"),
        ("a.avi", "pcm_u8", ".mp4"),
        ("a.m2ts", "pcm_bluray", ".mkv"),
        ("a.m2ts", "pcm_bluray", ".m2ts"),
        ("a.vob", "pcm_dvd", ".mkv"),
        ("a.mkv", "flac", ".mov"),
        ("a.mkv", "truehd -strict -2", ".mkv"),
        ("a.ts", "aac", ".mkv"),
    ],
)
def test_sound_keeps_every_sample(video, tmp_path, name, codec, suffix):
    source = make(tmp_path / name, PATTERN, TONE, f"-ar 48000 -ac 2 -c:a {codec}")
    assert sound(video(source, "-o", tmp_path / f"out{suffix}").path) == sound(source)


@pytest.mark.parametrize(
    ("name", "codec", "suffix"), [("a.wmv", "wmav2", ".mp4"), ("a.mkv", "flac", ".mov"), ("a.mkv", "pcm_s24le", ".mp4")]
)
def test_sound_after_a_gap_stays_in_step(video, tmp_path, name, codec, suffix):
    beep = "-f lavfi -i aevalsrc=gt(t\\,2.5)*sin(3000*t):d=3 -af aselect=not(between(t\\,0.5\\,2))"
    source = make(tmp_path / name, "-f lavfi -i testsrc2=s=32x32:r=2:d=3", beep, f"-c:a {codec}")

    def beep_time(path):
        heard = ffmpeg("-i", path, "-af silencedetect=n=0.3:d=0.1 -f null -").stderr.decode()
        return (
            float(re.search(r"silence_end: (\S+)", heard)[1]) - films.listing(path, "-enc_time_base:v 1/1000")[0][0][0]
        )

    assert beep_time(video(source, "-o", tmp_path / f"out{suffix}").path) == pytest.approx(beep_time(source), abs=0.003)


def test_lossy_sound_is_never_encoded_again(video, clip, tmp_path):
    assert re.search(
        r"\.webm cannot hold stream 1 \(audio, aac\); \.mp4 can", video(clip, "-o", tmp_path / "a.webm", status=1).err
    )


@pytest.fixture
def camera_film(tmp_path):
    """With a timecode track, a GoPro's telemetry and a phone's tags."""
    (tmp_path / "gps.bin").write_bytes(b"GPS5 where we were" * 3)
    data = make(
        tmp_path / "gps.ts",
        "-f data -raw_packet_size 18 -i",
        tmp_path / "gps.bin",
        "-map 0 -c copy -bsf setts=ts=N*9000",
    )
    return make(
        tmp_path / "a.mov",
        *(PATTERN, TONE, "-i", data, "-map 0 -map 1 -map 2 -c:d copy -tag:d gpmd -timecode 01:02:03:04", FAST_H264),
        "-movflags use_metadata_tags -metadata com.apple.quicktime.location.ISO6709=+48.8577+002.2950/",
        "-metadata creation_time=2020-02-03T04:05:06Z -metadata:s:a language=fra",
    )


def test_a_camera_film_keeps_timecode_telemetry_and_tags(video, camera_film):
    output = video(camera_film).path
    assert all(
        fact in films.info(output)
        for fact in ("tmcd", "01:02:03:04", "gpmd", "ISO6709: +48.8577", "2020-02-03T04:05:06")
    )
    assert b"GPS5 where we were" in output.read_bytes()


def test_strip_leaves_no_place_or_date(video, camera_film):
    output = video(camera_film, "--strip").path
    assert not re.search(b"GPS5|48.8577", output.read_bytes())
    assert "2020" not in films.info(output).replace(str(output), "") and "(fra)" in films.info(output)


def test_strip_leaves_no_place_in_subtitles_covers_or_attachments(video, extras):
    (extras / "flight.srt").write_text(CUES.replace("second", "F/2.8, ISO 100, GPS (2.2950, 48.8577, 19)"))
    (extras / "fontaine.gpx").write_text("48.8577")
    cover = (extras / "cover.jpg").read_bytes()
    (extras / "cover.jpg").write_bytes(cover[:2] + b"\xff\xe1\0\x0fExif\0\0" + b"48.8577" + cover[2:])
    source = make(
        extras / "a.mkv",
        *(PATTERN, "-i", extras / "flight.srt", "-i", extras / "cues.srt", "-map 0 -map 1 -map 2 -c:s srt"),
        *("-attach", extras / "font.ttf", "-metadata:s:t:0 mimetype=application/x-truetype-font"),
        *("-attach", extras / "fontaine.gpx", "-metadata:s:t:1 mimetype=text/xml"),
        *("-attach", extras / "cover.jpg", "-metadata:s:t:2 mimetype=image/jpeg"),
    )
    assert source.read_bytes().count(b"48.8577") == 3
    result = video(source, "--strip")
    assert b"48.8577" not in result.path.read_bytes() and result.err.count("left out") == 3
    assert cues(result.path) == CUES and "font.ttf" in films.info(result.path)


def test_a_phones_turned_picture_stays_in_view(video, clip, tmp_path):
    def turned(height):
        return struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, height << 16, 0, 1 << 30)

    data = clip.read_bytes()
    at = data.index(b"tkhd") + 44
    (tmp_path / "a.mp4").write_bytes(data[:at] + turned(64) + data[at + 36 :])
    assert turned(128) in video(tmp_path / "a.mp4").path.read_bytes()


def test_a_data_track_that_cannot_be_written_is_named(video, camera_film):
    camera_film.write_bytes(camera_film.read_bytes().replace(b"gpmd", b"mebx"))
    result = video(camera_film)
    assert "stream 2 (data" in result.err and result.path.suffix == ".mov"


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_variable_rate_and_late_start_over_many_segments(video, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("himamba_cli.video.pipeline.LONGEST_SEGMENT", 7)
    uneven = "-vf settb=1/1000,setpts=300+N*17+N*N*3+900*gt(N\\,9) -fps_mode passthrough -enc_time_base 1/1000"
    source = make(tmp_path / f"a{suffix}", "-f lavfi -i testsrc2=s=96x64:d=1 -f lavfi -i sine=d=3", uneven, FAST_H264)
    output = video(source).path
    films.assert_same_times(source, output)
    films.assert_streams_copied(source, output)
    assert ffmpeg("-v error -i", output, "-enc_time_base demux -f null -").stderr == b""


def test_a_film_trimmed_by_an_edit_list(video, tmp_path):
    whole = make(tmp_path / "whole.mp4", "-f lavfi -i testsrc2=s=96x64:d=2 -f lavfi -i sine=d=2 -preset veryfast")
    source = make(tmp_path / "a.mp4", "-ss 1.3 -i", whole, "-c copy")
    output = video(source).path
    films.assert_same_times(source, output)
    assert sound(output) == sound(source)
    moved = video(source, "-o", tmp_path / "out.mkv").path
    assert films.frames(moved)[0][0] < 0.1


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_trial_of_a_part(video, tmp_path, suffix):
    beep = "-f lavfi -i aevalsrc=between(t\\,40.5\\,40.6)*sin(3000*t):s=8000:d=50"
    flash = "-f lavfi -i color=s=32x32:r=10:d=50,negate=enable=eq(n\\,405)"
    source = make(tmp_path / f"a{suffix}", flash, beep, "-c:v libx264 -preset veryfast -g 20 -c:a aac")
    output = video(source, "--start", "0:39.95", "--duration", "1").path
    shown = films.frames(output)
    assert len(shown) == 10 and shown[0][0] < 0.001
    lit = films.pictures(output, (2, 2)).mean((1, 2, 3)).argmax()
    loud = re.search(
        r"silence_end: (\S+)", ffmpeg("-i", output, "-af silencedetect=n=0.3:d=0.1 -f null -").stderr.decode()
    )
    assert float(loud[1]) == pytest.approx(shown[lit][0], abs=0.003)
    assert films.copied_streams(output)[0][-1][0] < 1
    assert "0:00:50" in video(source, "--start", "70", status=1).err


def test_a_trial_shortens_subtitles_and_chapters(video, extras):
    source = make(
        extras / "a.mkv", PATTERN, "-i", extras / "cues.srt", "-i", extras / "chapters.txt", "-map_chapters 2 -c:s srt"
    )
    output = video(source, "--start", "0.12", "--duration", "0.16").path
    assert re.findall(r"00,(\d+)", cues(output)) == ["000", "080", "120", "160"]
    assert re.findall(r"start (\S+), end (\S+)", films.info(output)) == [
        ("0.000000", "0.080000"),
        ("0.080000", "0.160000"),
    ]


@pytest.mark.parametrize("name", ["hevc-10bit.mp4", "prores-422-10bit.mov", "vp9-odd-size.webm", "h264-subtitles.mkv"])
def test_small_files_from_elsewhere(video, shared, tmp_path, name):
    source = shared / "data/formats/videos" / name
    output = video(source, "-o", tmp_path, "-s", "1").path
    films.assert_same_times(source, output)
    films.assert_streams_copied(source, output)
