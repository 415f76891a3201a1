import pytest
import torch
from moving import panning, stirred, tiny_small_vsrm

from himamba_cli.evaluation.bicubic import reduce
from himamba_cli.evaluation.metrics import psnr
from himamba_cli.kernels import load_backend
from himamba_cli.models.catalogue import load_model
from himamba_cli.models.flow import luma
from himamba_cli.models.vsrm_measurements import FINE, Alignment, CameraBlur


@pytest.mark.parametrize("scale", [2, 4])
def test_the_alignment_reads_what_a_shifted_frame_shows(scale):
    truths = panning(2, 32 * scale, (3, -1))
    blurred = CameraBlur(scale)(torch.pixel_unshuffle(luma(truths[:1]), scale))
    flows = (torch.tensor([3, -1]) / scale)[:, None, None].expand(1, 1, 2, 32, 32)
    error = Alignment(flows).read(blurred) - luma(reduce(truths[1:], scale))
    assert error[..., 4:-4, 4:-4].abs().mean() < 0.5 / 255


def test_spreading_is_the_transpose_of_reading():
    alignment, blur = Alignment(3 * torch.randn(2, 3, 2, 7, 5)), CameraBlur(2)
    fine, values = torch.randn(2, FINE**2, 7, 5), torch.randn(2, 3, 7, 5)
    assert torch.isclose((alignment.read(fine) * values).sum(), (fine * alignment.spread(values)).sum(), atol=1e-4)
    detail = torch.nn.functional.pad(torch.randn(2, 4, 5, 3), (1, 1, 1, 1))
    assert torch.isclose((blur(detail) * fine).sum(), (detail * blur.transposed(fine)).sum(), atol=1e-4)


@torch.no_grad()
def test_a_result_is_the_same_from_any_window_that_holds_its_context():
    network, clip = stirred(tiny_small_vsrm()), reduce(panning(9, 64), 4)[None]
    whole, context = network(clip, 2), network.context
    part = network(clip[:, 4 - context : 5 + context], 2, keep=slice(context, context + 1))
    assert torch.allclose(part[:, 0], whole[:, 4], atol=1e-5)


@pytest.mark.parametrize("scale", [2, 4])
def test_the_bundled_weights_gain_from_motion_and_take_nothing_from_another_scene(scale):
    network, ops = load_model("VSRM-S"), load_backend("auto", torch.device("cpu"))
    truths = panning(5, 40 * scale, (1, 3), corner=(150, 330))
    foreign = panning(5, 40 * scale, name="coffee.png").index_copy(0, torch.tensor([2]), truths[2:3])
    with torch.no_grad():
        results = [
            network(reduce(clip, scale)[None], scale, ops, slice(len(clip) // 2, len(clip) // 2 + 1))[0]
            for clip in (truths[2:3], truths, foreign)
        ]
    alone, moving, cut = psnr(torch.cat(results), truths[[2, 2, 2]], 4 * scale)
    assert moving > alone + 0.7
    assert cut > alone - 0.1
