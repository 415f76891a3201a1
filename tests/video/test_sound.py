import av
import films
import pytest
from films import FAST_H264, make

from himamba_cli.video.source import probe

FILM = "-f lavfi -i testsrc2=s=32x32:r=5:d=2 -f lavfi -i anoisesrc=d=2:seed=1"


def spoil(source, number):
    """Overwrites most of one packet of sound."""
    with av.open(source) as container:
        packet = [bytes(packet) for packet in container.demux(audio=0) if packet.size][number]
    data = source.read_bytes()
    assert data.count(packet) == 1
    source.write_bytes(data.replace(packet, packet[:20] + b"\xff" * (len(packet) - 20)))


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.mkv", "ac3"), ("a.mkv", "flac")])
def test_damage_to_the_sound_alone_is_told_before_the_work_and_copied(video, tmp_path, name, codec):
    source = make(tmp_path / name, FILM, FAST_H264, f"-c:a {codec}")
    assert not probe(source).survey.damaged_sound
    spoil(source, 12)
    result = video(source)
    assert f"stream 1 (audio, {codec}) is damaged near 0:00:0" in result.err.splitlines()[0]
    films.assert_streams_copied(source, result.path)


@pytest.mark.parametrize("number", [0, -1])
def test_a_torn_first_or_last_packet_is_no_damage(tmp_path, number):
    spoil(source := make(tmp_path / "a.mp4", FILM, FAST_H264), number)
    assert not probe(source).survey.damaged_sound
