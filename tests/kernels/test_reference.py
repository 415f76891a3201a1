import pytest
import torch

from himamba_cli.errors import HimambaError
from himamba_cli.kernels import load_backend
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.himamba import DIRECTIONS


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 2), (4, 4), (3, 7)])
def test_scan_is_the_recurrence_pixel_by_pixel(height, width, direction):
    torch.manual_seed(0)
    (u, delta), (B, C), A = torch.rand(2, 2, height, width, 5), torch.randn(2, 2, height, width, 3), -torch.rand(5, 3)
    order = [(y, x) for y in range(height) for x in range(width)]
    order.sort(key=lambda at: at[::-1] if direction.columns else at, reverse=direction.backwards)
    state, expected = torch.zeros(2, 5, 3), torch.empty_like(u)
    for y, x in order:
        time = delta[:, y, x, :, None]
        state = (time * A).exp() * state + time * u[:, y, x, :, None] * B[:, y, x, None]
        expected[:, y, x] = (state * C[:, y, x, None]).sum(-1)
    torch.testing.assert_close(REFERENCE.scan(u, delta, A, B, C, direction), expected)


@pytest.mark.parametrize(("device", "expected"), [("cpu", "cpu"), ("mps", "reference")])
def test_auto_chooses_by_device(device, expected):
    assert load_backend("auto", torch.device(device)).name == expected


@pytest.mark.parametrize("name", ["triton", "mamba-ssm", "fastest"])
def test_a_backend_that_cannot_run_says_what_to_do(name):
    with pytest.raises(HimambaError, match=f"backend {name} .*auto"):
        load_backend(name, torch.device("cpu"))
