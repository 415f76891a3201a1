"""Against mamba-ssm itself on a GPU that has it, and otherwise a stand-in that makes the checks its C++ makes."""

import importlib
import runpy
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from himamba_cli.errors import HimambaError
from himamba_cli.files import PACKAGE
from himamba_cli.kernels.layers import Direction, Mixer
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.himamba import DIRECTIONS

DEVICE = "cuda" if torch.cuda.is_available() and find_spec("mamba_ssm") else "cpu"


def stand_in(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False):
    batch, channels, length = u.shape
    assert (D, z, delta_bias, delta_softplus, return_last_state) == (None, None, None, False, False)
    assert u.dtype in (torch.float32, torch.float16, torch.bfloat16) and A.dtype == torch.float32
    assert u.dtype == delta.dtype == B.dtype == C.dtype
    assert delta.shape == u.shape and len(A) == channels and B.shape == C.shape == (batch, A.shape[1], length)
    assert all(x.stride(-1) == 1 or length == 1 for x in (u, delta, B, C))
    state, y = A.new_zeros(batch, *A.shape), []
    for u_t, delta_t, B_t, C_t in zip(*(x.float().unbind(2) for x in (u, delta, B, C)), strict=True):
        state = (delta_t[..., None] * A).exp() * state + (delta_t * u_t)[..., None] * B_t[:, None]
        y.append((state * C_t[:, None]).sum(2))
    return torch.stack(y, 2).to(u.dtype)


@pytest.fixture(scope="module")
def ops():
    name = "himamba_cli.kernels.mamba_ssm"
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            patch.setitem(
                sys.modules, "mamba_ssm.ops.selective_scan_interface", SimpleNamespace(selective_scan_fn=stand_in)
            )
        module = importlib.import_module(name)
    yield module.MambaSsmBackend()
    del sys.modules[name]


def mixer_and_input(grid=(2, 3, 5)):
    torch.manual_seed(0)
    return Mixer(6, 4).to(DEVICE), torch.randn(*grid, 6, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 3, 5)])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_output_and_gradients(ops, grid, direction):
    layer, x = mixer_and_input(grid)
    results = [backend.mixer(x, layer, direction) for backend in (ops, REFERENCE)]
    gradients = [torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]) for y in results]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_mixed_precision_is_made_one(ops):
    layer, x = mixer_and_input()
    u, delta, A, B = x.half(), x.abs(), -layer.A_log[:6].exp(), x[..., :4]
    results = [backend.scan(u, delta, A, B, B, Direction()) for backend in (ops, REFERENCE)]
    torch.testing.assert_close(*results, atol=2e-2, rtol=1e-2)


def test_a_build_for_another_torch_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.selective_scan_interface", None)
    with pytest.raises(HimambaError, match="install it again for this torch"):
        runpy.run_path(str(PACKAGE / "kernels" / "mamba_ssm.py"))


@torch.no_grad()
def test_torch_compile_takes_it_whole(ops):
    layer, x = mixer_and_input()
    compiled = torch.compile(ops.mixer, backend="eager", fullgraph=True)
    direction = Direction(True, True)
    torch.testing.assert_close(
        compiled(x, layer, direction), REFERENCE.mixer(x, layer, direction), atol=1e-4, rtol=1e-3
    )
