"""Segments, and going on after a stop."""

import errno
import json
import shutil
from itertools import count
from pathlib import Path
from threading import Event

import films
import pytest
import torch
from films import FAST_H264, make
from stand_ins import interpolating, trivial_network

from himamba_cli.engine import Engine
from himamba_cli.errors import HimambaError
from himamba_cli.models.himamba import HiMambaConfig
from himamba_cli.models.vsrm_small import SmallVSRM, SmallVSRMConfig
from himamba_cli.models.weights import save_weights
from himamba_cli.video import job, pipeline, segments, upscaling
from himamba_cli.video.request import Request, Watcher
from himamba_cli.video.upscaling import upscale_video


class Smearing(Engine):
    """Stands in for a temporal model: each frame is mixed with the two on either side."""

    context = 2

    def __init__(self):
        super().__init__(trivial_network(), backend="reference")
        self.context, self.given = 2, 0

    def frames(self, frames, size, **options):
        clip = list(super().frames(frames, size, **options))
        self.given += len(clip)
        return (torch.stack(clip[max(n - 2, 0) : n + 3]).mean(0) for n in range(len(clip)))


class Stop(Watcher):
    def __init__(self, after):
        self.left = after

    def advance(self):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(pipeline, "LONGEST_SEGMENT", 12)
    monkeypatch.setattr(pipeline, "SHORTEST_SEGMENT", 4)


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    pattern = "-f lavfi -i testsrc2=s=64x48:d=2 -f lavfi -i sine=d=2"
    return make(tmp_path_factory.mktemp("film") / "a.mp4", pattern, "-preset veryfast -x264-params open-gop=1:keyint=9")


@pytest.fixture
def source(master, tmp_path):
    return shutil.copy(master, tmp_path / "a.mp4")


def stopped(source, after, engine=None):
    with pytest.raises(KeyboardInterrupt):
        upscale_video(engine or Smearing(), source, watcher=Stop(after))
    assert not source.with_name("a_x2.mp4").exists()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_resumed_film_is_the_unbroken_one(source, tmp_path):
    unbroken = upscale_video(Smearing(), source, tmp_path / "unbroken.mp4")
    for after in (3, 14, 30):
        stopped(source, after)
    engine = Smearing()
    assert upscale_video(engine, source).read_bytes() == unbroken.read_bytes()
    assert engine.given == (2 + 12 + 2) + (2 + 2)
    assert names(tmp_path) == ["a.mp4", "a_x2.mp4", "unbroken.mp4"]


def test_segments_do_not_show_however_they_are_cut_or_shared(source, tmp_path, monkeypatch):
    lossless = Request(crf=0)
    engines = [Smearing(), Smearing()]
    shared_out = upscale_video(engines, source, tmp_path / "shared.mp4", lossless)
    assert all(engine.given for engine in engines)
    monkeypatch.setattr(pipeline, "LONGEST_SEGMENT", 1000)
    whole = upscale_video(Smearing(), source, tmp_path / "whole.mp4", lossless)
    monkeypatch.setattr(pipeline, "SEGMENT_SECONDS", 0)
    engine = Smearing()
    slow = upscale_video(engine, source, tmp_path / "slow.mp4", lossless)
    assert engine.given == 50 + 12 * 4
    assert films.frames(shared_out) == films.frames(whole) == films.frames(slow)


def test_a_temporal_model_through_a_cut_repeated_frames_and_a_resume(video, tmp_path):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = SmallVSRM(SmallVSRMConfig(HiMambaConfig(channels=3, depths=()), 16, 4, 1, (1,), scales=(2,)))
        interpolating(network.backbone)
        network.outputs["x2"].guess.weight.normal_(std=0.1)
    save_weights(network, weights := tmp_path / "temporal.safetensors")
    scenes = "-vf scale=32:24,loop=2:1:5,negate=enable=gte(n\\,15),setpts=N/25/TB -frames 20 -c:v ffv1"
    source = make(tmp_path / "a.mkv", "-f lavfi -i testsrc2=s=96x64", scenes)
    engine, lossless = Engine(weights, backend="reference"), Request(codec="ffv1")
    with pytest.raises(KeyboardInterrupt):
        upscale_video(engine, source, request=lossless, watcher=Stop(14))
    result = video(source, "-m", weights, "--codec", "ffv1")
    assert "going on after frame 12" in result.err
    films.assert_same_times(source, result.path)

    def checksums(path):
        return [checksum for *_, checksum in films.frames(path)]

    resumed = checksums(result.path)
    assert len(set(resumed)) == len(set(checksums(source))) == 18
    assert resumed != checksums(video(source, "-o", tmp_path / "alone.mkv", "--codec", "ffv1").path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "LONGEST_SEGMENT", 1000)
        unbroken = upscale_video(engine, source, tmp_path / "unbroken.mkv", lossless)
    assert abs(films.pictures(unbroken, (48, 64)) - films.pictures(result.path, (48, 64)).astype(int)).max() <= 1


def test_a_slow_model_that_reads_ahead_gets_short_segments(source, monkeypatch):
    engine = Smearing()
    monkeypatch.setattr(pipeline, "monotonic", lambda: 10 * engine.given)
    stopped(source, 30, engine)
    made = job.Job(source.with_name("a_x2.mp4")).segments()
    assert [segment.frames for segment in made] == [12, 4, 4, 4, 4]


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1", "vp9"])
def test_two_devices_and_each_codec_across_segments(video, source, codec):
    output = video(source, "--device", "cpu,cpu", "--codec", codec, "--duration", "1.04").path
    assert films.time_error(films.frames(source)[:26], films.frames(output)) < 0.001
    assert abs(films.pictures(output, (12, 16)) - films.pictures(source, (12, 16))[:26].astype(int)).mean() < 2.5


def test_a_changed_setting_or_input_is_noticed(video, source, monkeypatch):
    stopped(source, 30)
    assert "starting anew, since the encoder changed" in video(source, "--crf", "20").err
    source.with_name("a_x2.mp4").unlink()

    stopped(source, 30)
    make(source, "-f lavfi -i testsrc2=s=64x48:d=2,negate", FAST_H264)
    monkeypatch.setattr(job, "WORTH_ASKING", 0)
    assert "the input changed" in video(source, status=1).err
    output = video(source, "--overwrite").path
    assert abs(films.pictures(output, (12, 16)) - films.pictures(source, (12, 16)).astype(int)).mean() < 2.5


def test_a_later_format_is_left_alone(video, source):
    stopped(source, 30)
    record = source.with_name("a_x2.mp4.unfinished") / "job.json"
    record.write_text(json.dumps({"format": job.FORMAT + 1}))
    assert "later himamba" in video(source, status=1).err
    assert len(list(record.parent.glob("*.segment"))) == 2


@pytest.mark.parametrize("stage", [(segments.SegmentWriter, "finish", 2), (upscaling, "assemble", 0)])
def test_a_full_disk_loses_nothing(video, source, tmp_path, monkeypatch, stage):
    owner, name, spared = stage
    real, calls = getattr(owner, name), count()

    def filling(*arguments):
        if next(calls) >= spared:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, filling)
        assert "the disk is full" in video(source, status=1).err
    assert f"going on after frame {spared * 12 or 50}" in video(source).err
    assert names(tmp_path) == ["a.mp4", "a_x2.mp4"]


def test_the_work_goes_on_while_an_encoder_is_drained(source, monkeypatch):
    real, made, far_enough = segments.SegmentWriter.finish, count(), Event()

    class Counting(Watcher):
        def advance(self):
            if next(made) == 12 + pipeline.ENCODED_BEHIND + 6:
                far_enough.set()

    def slow(*arguments):
        assert far_enough.wait(60)
        real(*arguments)

    monkeypatch.setattr(segments.SegmentWriter, "finish", slow)
    assert len(films.frames(upscale_video(Smearing(), source, watcher=Counting()))) == 50


def test_a_torn_segment_is_made_again(source):
    stopped(source, 30)
    torn = next(source.with_name("a_x2.mp4.unfinished").glob("*.segment"))
    torn.write_bytes(torn.read_bytes()[:-100])
    films.assert_same_times(source, upscale_video(Smearing(), source))


def test_nothing_is_overwritten_unasked(video, source):
    video(source)
    assert "exists already" in video(source, status=1).err
    video(source, "--overwrite")
    assert "replace the input" in video(source, "-o", source, "--overwrite", status=1).err
    assert names(source.parent) == ["a.mp4", "a_x2.mp4"]


def test_a_file_that_appears_meanwhile_is_not_overwritten(video, source):
    output = source.with_name("a_x2.mp4")

    class Intruding(Watcher):
        def assembling(self):
            output.write_text("mine")

    with pytest.raises(HimambaError, match="appeared meanwhile"):
        upscale_video(Smearing(), source, watcher=Intruding())
    assert output.read_text() == "mine" and len(job.Job(output).segments()) == 5


def test_an_output_that_cannot_be_replaced_is_not_taken_for_the_new_one(video, source, monkeypatch):
    output, real = source.with_name("a_x2.mp4"), Path.replace
    output.write_text("open in a player")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda old, new: real(old, output / "busy" if new == output else new))
        assert "cannot be replaced" in video(source, "--overwrite", status=1).err
    assert "exists already" in video(source, status=1).err
    assert "going on after frame 50" in video(source, "--overwrite").err


def test_two_runs_do_not_share_a_job(source):
    with job.Job(source.with_name("a_x2.mp4")).held(), pytest.raises(HimambaError, match="another himamba"):
        upscale_video(Smearing(), source)
