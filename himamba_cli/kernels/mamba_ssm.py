"""The `mamba-ssm` backend: the reference operations around Mamba's own CUDA scan, as stock models run."""

import torch
from torch import Tensor

from himamba_cli.errors import HimambaError
from himamba_cli.kernels.layers import Direction
from himamba_cli.kernels.reference import Backend, to_grid, to_sequence

try:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
except ImportError as error:  # its extension is built for one release of torch
    raise HimambaError(
        f"backend mamba-ssm does not load ({error}); install it again for this torch, or use --backend reference"
    ) from error

MOST_ELEMENTS = 2**31  # older releases use 32-bit offsets


@torch.library.custom_op("himamba::selective_scan", mutates_args=())
def traceable_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """One opaque step to torch.compile, which would otherwise break its graph at every scan."""
    return selective_scan_fn(u, delta, A, B, C)


@traceable_scan.register_fake
def _(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    return torch.empty_like(delta)


class MambaSsmBackend(Backend):
    name = "mamba-ssm"

    def scan(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, direction: Direction) -> Tensor:
        """The kernel takes (batch, channels, length), all in one precision but for A, and runs forward only."""
        if u.numel() >= MOST_ELEMENTS:
            return super().scan(u, delta, A, B, C, direction)
        u_line, delta_line, B_line, C_line = (
            to_sequence(x.to(u.dtype), direction).mT.contiguous() for x in (u, delta, B, C)
        )
        scan = selective_scan_fn if torch.is_grad_enabled() else traceable_scan
        y = scan(u_line, delta_line, A.float(), B_line, C_line)
        return to_grid(y.mT.float(), u.shape[1], u.shape[2], direction)
