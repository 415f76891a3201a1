import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from himamba_cli.video.pixels import Coding, Layout, planes_of, to_planes, to_rgb


def as_frame(image, coding):
    frame = av.VideoFrame(image.shape[2], image.shape[1], coding.layout.name)
    for plane, values in zip(planes_of(frame), to_planes(image, coding), strict=True):
        plane[...] = values
    return frame


@pytest.mark.parametrize(
    ("matrix", "depth", "full_range", "red"),
    [
        (6, 8, False, (81, 90, 240)),
        (1, 8, False, (63, 102, 240)),
        (9, 10, False, (294, 387, 960)),
        (6, 8, True, (76, 85, 255)),
    ],
)
def test_red_has_the_levels_of_the_standards(matrix, depth, full_range, red):
    image = torch.tensor([1.0, 0, 0])[:, None, None].expand(3, 2, 2)
    assert (
        tuple(plane[0, 0].item() for plane in to_planes(image, Coding(Layout("420", depth), matrix, full_range))) == red
    )


@settings(max_examples=40)
@given(
    st.builds(
        Coding,
        st.builds(Layout, st.sampled_from(["420", "422", "444"]), st.sampled_from([8, 10, 16]), st.booleans()),
        st.sampled_from([1, 4, 5, 7, 8, 9]),
        st.booleans(),
    ),
    st.tuples(*[st.floats(0, 1)] * 4),
)
def test_a_flat_colour_comes_back(coding, colour):
    image = torch.tensor(colour)[: 3 + coding.layout.alpha, None, None].expand(-1, 4, 6)
    assert (to_rgb(as_frame(image, coding), coding, "cpu") - image).abs().max() < 2 / 2**coding.layout.depth


@pytest.mark.parametrize("siting", ["left", "center", "topleft"])
def test_chroma_stays_in_place(siting):
    """A ramp is interpolated exactly, so any error is a shift."""
    ramp = torch.linspace(0.1, 0.9, 16)
    image = torch.stack([ramp.expand(16, 16), torch.full((16, 16), 0.5), ramp[:, None].expand(16, 16)])
    coding = Coding(Layout("420", 16), 1, False, siting)
    frame = as_frame(image, coding)
    assert (to_rgb(frame, coding, "cpu") - image)[:, 4:-4, 4:-4].abs().max() < 1e-3
    other = Coding(Layout("420", 16), 1, False, "bottom")
    assert (to_rgb(frame, other, "cpu") - image)[:, 4:-4, 4:-4].abs().max() > 1e-2


def test_every_decodable_format_has_a_planar_one():
    for name in av.video.format.names:
        if (format := av.VideoFormat(name)).components:
            layout = Layout.holding(format)
            assert (
                len(planes_of(av.VideoFrame(4, 4, layout.name)))
                == (1 if layout.sampling == "grey" else 3) + layout.alpha
            )
    assert np.array_equal([Layout.holding(av.VideoFormat(n)).depth for n in ("p010le", "rgb48be")], [10, 16])
