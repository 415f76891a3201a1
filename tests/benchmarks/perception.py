"""PSNR and three perceptual distances at x4, beside Real-ESRGAN's realesr-general-x4v3. Lower distances are better.

    pip install transformers && pip install --no-deps lpips dists-pytorch
    python tests/benchmarks/perception.py FOLDER [-m MODEL]... [--detail D]... [--jpeg Q]... [--rival FILE] [--save DIR]

The two metrics' packages need torchvision, so only their learned weights are used, on timm's copy of the same VGG-16.
`--rival` is the network in ncnn's format: models/RealESRGAN_General_x4_v3.bin of github.com/upscayl/custom-models.
"""

import argparse
import io
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import safe_open

from himamba_cli import Upscaler
from himamba_cli.evaluation.bicubic import crop_to_multiple
from himamba_cli.evaluation.datasets import open_dataset, read_item
from himamba_cli.evaluation.metrics import psnr, to_levels
from himamba_cli.training.perceptual import IMAGENET_DEVIATION, IMAGENET_MEAN

SCALE = 4
VGG_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))


def packaged(package, file):
    return torch.load(Path(find_spec(package).origin).parent / file, "cpu", weights_only=True)


class Distances:
    """Each takes a result and its truth, stacked."""

    def __init__(self):
        from transformers import Dinov2Model

        with safe_open(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"), "pt") as file:
            self.vgg = {name: file.get_tensor(name) for name in file.keys() if "features" in name}  # noqa: SIM118
        self.gains = list(packaged("lpips", "weights/v0.1/vgg.pth").values())
        self.shares = packaged("DISTS_pytorch", "weights.pt")
        self.dino = Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False)
        self.mean, self.deviation = torch.tensor([IMAGENET_MEAN, IMAGENET_DEVIATION])[..., None, None]

    def features(self, pair, pool):
        x = ((pair - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        for stage in VGG_STAGES:
            for layer in stage:
                x = F.conv2d(x, *(self.vgg[f"features.{layer}.{part}"] for part in ("weight", "bias")), 1, 1).relu_()
            yield x
            x = pool(x)

    def lpips(self, pair):
        """Zhang et al. 2018, in its VGG form."""
        units = (F.normalize(x, eps=1e-10) for x in self.features(pair, partial(F.max_pool2d, kernel_size=2)))
        return sum(((x - y).square() * gain).sum(1).mean() for (x, y), gain in zip(units, self.gains, strict=True))

    def dists(self, pair):
        """Ding et al. 2020, at the picture's own size."""
        window = torch.tensor([0.25, 0.5, 0.25])

        def pool(x):
            kernel = window.outer(window).expand(x.shape[1], 1, 3, 3)
            return (F.conv2d(x.square(), kernel, None, 2, 1, 1, x.shape[1]) + 1e-12).sqrt()

        textures, structures = [], []
        for x in (pair, *self.features(pair, pool)):
            means = x.mean((2, 3))
            x = x - means[..., None, None]
            textures.append((2 * means.prod(0) + 1e-6) / (means.square().sum(0) + 1e-6))
            structures.append((2 * (x[0] * x[1]).mean((1, 2)) + 1e-6) / (x.square().mean((2, 3)).sum(0) + 1e-6))
        shares = torch.cat([self.shares["alpha"].flatten(), self.shares["beta"].flatten()])
        return 1 - shares @ torch.cat(textures + structures) / shares.sum()

    def dinov2(self, pair):
        """One less the mean cosine between the last layer's patch tokens. No model here was trained on it."""
        x, y = self.dino(crop_to_multiple((pair - self.mean) / self.deviation, 14)).last_hidden_state[:, 1:]
        return 1 - F.cosine_similarity(x, y).mean()


def compact(path):
    """ncnn's file has each convolution's tag, float16 weights and float32 biases, and then its PReLU's slopes."""
    file, layers = io.BytesIO(path.read_bytes()), []

    def read(dtype, *shape):
        return torch.tensor(np.frombuffer(file.read(dtype(0).nbytes * np.prod(shape)), dtype)).view(shape).float()

    for inputs, outputs in pairwise([3, *[64] * 33, 3 * SCALE**2]):
        file.read(4)
        weight, bias = read(np.float16, outputs, inputs, 3, 3), read(np.float32, outputs)
        layers.append((weight, bias, read(np.float32, outputs) if outputs == 64 else torch.ones(1)))
    assert not file.read()

    def upscale(low):
        x = low[None]
        for weight, bias, slopes in layers:
            x = F.prelu(F.conv2d(x, weight, bias, padding=1), slopes)
        return (F.pixel_shuffle(x, SCALE) + F.interpolate(low[None], scale_factor=SCALE))[0]

    return upscale


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("-m", "--model", action="append", default=[])
    parser.add_argument("--detail", action="append", type=float, default=[])
    parser.add_argument("--jpeg", action="append", type=int, help="0 is a clean input")
    parser.add_argument("--rival", type=Path)
    parser.add_argument("--save", type=Path)
    arguments, distances = parser.parse_args(), Distances()
    contenders = {Path(model).stem: partial(Upscaler(model), scale=SCALE) for model in arguments.model}
    contenders |= {f"--detail {share}": partial(Upscaler(detail=share), scale=SCALE) for share in arguments.detail}
    if arguments.rival:
        contenders["realesr-general-x4v3"] = compact(arguments.rival)
    items = open_dataset(arguments.folder).items
    print("| Input | Model | PSNR | LPIPS | DISTS | DINOv2 |\n|---|---|--:|--:|--:|--:|")
    for quality in arguments.jpeg or [70]:
        for name, upscale in contenders.items():
            scores = []
            for item in items:
                [(low, truth)] = read_item(item, SCALE, quality or None)
                result = to_levels(upscale(low))
                if arguments.save:
                    picture = Image.fromarray(result.permute(1, 2, 0).numpy())
                    picture.save(arguments.save / f"{item.name} {quality} {name}.png")
                pair = torch.stack([result, truth]) / 255
                apart = [distance(pair) for distance in (distances.lpips, distances.dists, distances.dinov2)]
                scores.append([psnr(*pair, border=SCALE, luma=True), *apart])
            means = "{:.2f} | {:.3f} | {:.3f} | {:.3f}".format(*torch.tensor(scores).mean(0))
            print(f"| {f'JPEG {quality}' if quality else 'Clean'} | {name} | {means} |", flush=True)


if __name__ == "__main__":
    main()
