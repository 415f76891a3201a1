"""A second stream for the mixers of regions, which are too small to fill a GPU and need only one another."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from himamba_cli.kernels.gpu.features import Origin, exposed


@cache
def _beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device, priority=-1)


def run_aside(run: Callable[[Tensor], Tensor], source: Origin, channels: int) -> Tensor:
    """What the caller does next waits for this, but this does not wait for what the caller did since `source`."""
    main = torch.cuda.current_stream()
    side = _beside(main)
    if source.stream is not side:
        side.wait_stream(main)
        source.features.record_stream(side)
    with torch.cuda.stream(side):
        result = run(source.features)
    main.wait_stream(side)
    result.record_stream(main)
    return exposed(result, channels, True, side)
