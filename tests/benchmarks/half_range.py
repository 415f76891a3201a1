"""How near S's activations come to float16's limit of 65,504 as its matrices grow, as they do early in training.

python tests/benchmarks/half_range.py
"""

from collections import defaultdict

import torch
import torch.nn.functional as F

from himamba_cli.files import bundled
from himamba_cli.kernels.reference import Backend
from himamba_cli.models.catalogue import load_model
from himamba_cli.pictures.reading import read_rgb

MATRICES = ("in_proj.weight", "out_proj.weight", "x_proj.weight", "region_up.weight", "region_down.weight")
peaks = defaultdict(float)


def note(name, *tensors):
    peaks[name] = max(peaks[name], *(float(x.abs().max()) for x in tensors))


class Watching(Backend):
    def scan(self, u, delta, A, B, C, direction):
        y = super().scan(u, delta, A, B, C, direction)
        note("the scan's output", y)
        note("any other", u, delta, B, C)
        return y


def pictures():
    """A photograph, a grating and specks."""
    photograph = torch.from_numpy(read_rgb(bundled("samples") / "astronaut.png")).permute(2, 0, 1)[None] / 255
    ramp = torch.arange(40.0)
    grating = (((ramp[:, None] + 0.3 * ramp) * 2.2).sin() > 0).expand(1, 3, 40, 40)
    specks = torch.rand(1, 3, 40, 40, generator=torch.Generator().manual_seed(0)) > 0.9
    return torch.cat([F.avg_pool2d(photograph, 4)[..., 40:80, 30:70], grating, specks])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    model = load_model("S")
    trained = {name: x.clone() for name, x in model.state_dict().items()}
    for name, layer in model.named_modules():
        if name.endswith(("out_proj", ".norm", ".conv")):
            layer.register_forward_hook(lambda _, inputs, output: note("any other", *inputs, output))
    for gain in (1, 1.5, 2, 2.5):
        model.load_state_dict({name: x * gain if name.endswith(MATRICES) else x for name, x in trained.items()})
        peaks.clear()
        model(pictures(), 2, Watching())
        print(f"matrices x{gain}: " + ", ".join(f"{name} {peak:,.0f}" for name, peak in sorted(peaks.items())))
