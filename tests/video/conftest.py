from pathlib import Path

import pytest
from films import FAST_H264, PATTERN, TONE, make


@pytest.fixture
def video(himamba, trivial_weights):
    """`himamba video` with a network that interpolates. On success the result has the output's `path`."""

    def call(source, *arguments, status=0):
        result = himamba("video", source, "-m", trivial_weights, "--backend", "reference", *arguments)
        assert result.status == status, result.err
        if status:
            assert result.err.count("error: ") == 1
        else:
            result.path = Path(result.out.strip())
        return result

    return call


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """Ten frames with sound."""
    return make(tmp_path_factory.mktemp("clip") / "clip.mp4", PATTERN, TONE, FAST_H264)
