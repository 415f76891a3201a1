"""First, simple version."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from himamba_cli.kernels import load_backend
from himamba_cli.models.catalogue import load_model
from himamba_cli.models.network import Network

Size = tuple[int, int]
Progress = Callable[[int], object]


class Engine:
    def __init__(
        self,
        model: str | Path | Network = "S-photo",
        *,
        device: str | torch.device | None = None,
        backend: str = "auto",
        tile: int | None = None,
        ensemble: bool = False,
    ):
        self.device = torch.device(device or "cpu")
        self.ops = load_backend(backend, self.device)
        named = isinstance(model, str | Path)
        self.name = Path(model).name if named else type(model).__name__
        self.network = (load_model(model) if named else model).to(self.device)
        self.context = 0
        self.fingerprint = hashlib.sha256(
            b"".join(p.detach().numpy().tobytes() for p in self.network.parameters()) + bytes([ensemble])
        ).hexdigest()[:16]

    @torch.no_grad()
    def upscale(
        self, images: Tensor, size: Size, *, wrap: bool = False, precise: bool = False, progress: Progress | None = None
    ) -> Tensor:
        b, c, h, w = images.shape
        if c in (2, 4):
            return torch.cat(
                [self.upscale(images[:, :-1], size, progress=progress), self.upscale(images[:, -1:], size)], 1
            )
        scales = self.network.config.scales
        s = min((s for s in scales if s >= max(size[0] / h, size[1] / w)), default=max(scales))
        rows, columns = (torch.minimum(i, 2 * n - 1 - i) for n in (h, w) for i in [torch.arange(-4, n + 4) % (2 * n)])
        out = self.network(images.expand(-1, 3, -1, -1)[:, :, rows][..., columns], s, self.ops)[
            ..., 4 * s : -4 * s, 4 * s : -4 * s
        ]
        out = out.mean(1, keepdim=True) if c == 1 else out
        if out.shape[2:] != tuple(size):
            out = F.interpolate(out, size, mode="bicubic", antialias=True)
        if progress:
            progress(b * h * w)
        return out.clamp(0, 1)

    def strips(
        self,
        read: Callable[[int, int], Tensor],
        shape: tuple[int, int, int],
        size: Size,
        *,
        wrap: bool = False,
        precise: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[Tensor]:
        yield self.upscale(read(0, shape[1])[None], size, progress=progress)[0]

    def each(
        self, images: Sequence[Tensor], sizes: Sequence[Size], *, wrap: bool = False, precise: bool = False
    ) -> list[Tensor]:
        return [self.upscale(x[None], size)[0] for x, size in zip(images, sizes, strict=True)]

    def frames(self, frames: Iterable[Tensor], size: Size) -> Iterator[Tensor]:
        return (self.upscale(x[None], size)[0] for x in frames)
