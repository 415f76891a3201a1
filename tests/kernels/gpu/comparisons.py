"""The triton backend beside the reference: on the GPU if there is one, and otherwise in Triton's interpreter.

Triton chooses its interpreter once, on import, so the tests run these functions in a process of their own.
"""

import os
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from himamba_cli.files import bundled
from himamba_cli.kernels.layers import Direction, Fusion, GatedFFN, Mixer
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.himamba import SIZES, HiMamba, HiMambaConfig

DEVICE = torch.device("cuda", torch.cuda.device_count() - 1) if torch.cuda.is_available() else torch.device("cpu")


def prepare_process():
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # torch.empty is then full of NaN
    if DEVICE.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        _forbid_stray_accesses()
        _round_to_nearest()


def _round_to_nearest():
    """The interpreter cuts float32 down to bfloat16; a GPU rounds it."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounding(values, source, target, mode):
        if target != tl.bfloat16:
            return convert(values, source, target, mode)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    interpreter._convert_float = rounding


def _forbid_stray_accesses():
    """The interpreter reads and writes any address; a GPU would fault."""
    from triton.runtime import interpreter

    extents = []
    run = interpreter.InterpretedFunction.run

    def noting_extents(self, *arguments, **options):
        flat = [x for argument in arguments for x in (argument if isinstance(argument, tuple) else [argument])]
        tensors = [x for x in flat if isinstance(x, torch.Tensor)]
        ends = [1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) for x in tensors]
        extents[:] = [
            (x.data_ptr(), x.data_ptr() + end * x.element_size()) for x, end in zip(tensors, ends, strict=True)
        ]
        return run(self, *arguments, **options)

    def guard(name, pointers_at, mask_at):
        access = getattr(interpreter.InterpreterBuilder, name)

        def guarded(self, *arguments, **options):
            used = arguments[pointers_at].data[np.asarray(arguments[mask_at].data, bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in extents), f"stray {name}"
            return access(self, *arguments, **options)

        setattr(interpreter.InterpreterBuilder, name, guarded)

    interpreter.InterpretedFunction.run = noting_extents
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)


def backend(precise):
    from himamba_cli.kernels.gpu import TritonBackend

    return TritonBackend(precise)


def error(result, truth):
    assert result.shape == truth.shape
    return float((result.detach().double() - truth.detach()).norm() / truth.detach().norm().clamp(min=1e-12))


def random(*shape):
    return torch.randn(shape).to(DEVICE).requires_grad_()


def shaken(module, by=0.2):
    """No gain stays at 1 and no bias at 0, where a mistake would hide."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += (
                by * parameter.abs().mean().clamp(min=0.2 * (parameter.ndim == 1)) * torch.randn_like(parameter)
            )
    return module.to(DEVICE)


def errors(compute, inputs, precise, infer=True):
    """The relative error of `compute(ops)` and of its gradient for each of `inputs`, by name."""
    truth, result = compute(REFERENCE), compute(backend(precise))
    with torch.no_grad():  # other kernels, which keep nothing for a backward pass
        inferred = compute(backend(precise)) if infer else result
    weights = torch.randn_like(truth)
    wanted, found = (torch.autograd.grad((y * weights).sum(), list(inputs.values())) for y in (truth, result))
    return {"output": error(result, truth), "without gradients": error(inferred, truth)} | {
        name: error(x, y) if y.any() else float(x.abs().max()) for name, x, y in zip(inputs, found, wanted, strict=True)
    }


def scan(grid, channels, states, direction, delta_scale=0.3):
    torch.manual_seed(0)
    inputs = {"u": random(*grid, channels), "delta": random(*grid, channels), "A": random(channels, states)}
    inputs |= {"B": random(*grid, states), "C": random(*grid, states)}
    u, delta, A, B, C = inputs.values()
    return errors(
        lambda ops: ops.scan(u, delta_scale * delta.abs(), -A.exp(), B, C, Direction(*direction)), inputs, True, False
    )


def scan_in_long_chunks():
    from himamba_cli.kernels.gpu import scan as kernels

    with mock.patch.object(kernels, "FEWEST_STEPS", kernels.MOST_STEPS):
        return scan((1, 1, 2 * kernels.MOST_STEPS), 4, 1, (False, False), delta_scale=3)


def carry(batch, chunks, from_end):
    from himamba_cli.kernels.gpu.carry import carry

    torch.manual_seed(0)
    own, elapsed, rates = (x.detach() for x in (random(batch, chunks, 3, 48), random(batch, chunks, 48), random(4, 48)))
    elapsed, rates = 0.1 * elapsed.abs(), -rates.abs()
    truth, state = torch.empty_like(own), torch.zeros_like(own[:, 0])
    for chunk in reversed(range(chunks)) if from_end else range(chunks):
        truth[:, chunk] = state
        state = (elapsed[:, chunk, None] * rates[:3]).exp2() * state + own[:, chunk]
    with torch.cuda.device_of(own):
        return error(carry(own, elapsed, rates, from_end), truth)


def mixer(grid, channels, states, expansion, region, direction, precise, change=None):
    """With a skip and a fusion if `region` is (channels, size, spare rows and columns)."""
    torch.manual_seed(0)
    layer, x, skip, fusion = shaken(Mixer(channels, states, expansion)), random(*grid, channels), None, None
    if change:
        with torch.no_grad():
            change(layer)
    inputs = {"x": x, **dict(layer.named_parameters())}
    if region:
        coarse, size, spare = region
        regions = random(grid[0], *(-(-side // size) + spare for side in grid[1:]), coarse)
        skip, fusion = (
            random(channels),
            Fusion(regions, shaken(nn.Linear(coarse, channels, False)), random(channels), size),
        )
        inputs |= {"skip": skip, "regions": regions, "up": fusion.up.weight, "share": fusion.share}
    return errors(lambda ops: ops.mixer(x, layer, Direction(*direction), skip, fusion), inputs, precise, not change)


def make_scan_output_huge(layer):
    layer.conv.weight *= 100
    layer.conv.bias *= 100
    layer.x_proj.weight[layer.dt_proj.in_features :] *= 10


def make_deltas_tiny(layer):
    layer.dt_proj.bias.fill_(-18)
    layer.x_proj.weight[layer.dt_proj.in_features :] *= 1e4
    layer.D.zero_()


def ffn(grid, channels, hidden, with_skip, precise):
    torch.manual_seed(0)
    layer, x = shaken(GatedFFN(channels, hidden)), random(*grid, channels)
    inputs = {"x": x, **dict(layer.named_parameters())} | ({"skip": random(channels)} if with_skip else {})
    return errors(lambda ops: ops.gated_ffn(x, layer, inputs.get("skip")), inputs, precise)


def convolution(grid, inputs, outputs, residual_type, precise):
    torch.manual_seed(0)
    layer, x = shaken(nn.Conv2d(inputs, outputs, 3, padding=1)), random(*grid, inputs)
    tensors = {"x": x, "residual": random(*grid, outputs), **dict(layer.named_parameters())}
    return errors(lambda ops: ops.conv(x, layer, tensors["residual"].to(residual_type)), tensors, precise)


def regions(grid, channels, size, precise):
    torch.manual_seed(0)
    layer, x = shaken(nn.Linear(channels, channels // 2, False)), random(*grid, channels)
    return errors(lambda ops: ops.regions(x, layer, size), {"x": x, "weight": layer.weight}, precise)


def overflow_without_gradients():
    """Whether a scan output too large for float16 shows, so that the engine can try again in float32."""
    torch.manual_seed(0)
    layer = shaken(Mixer(16, 4))
    with torch.no_grad():
        make_scan_output_huge(layer)
        x = random(1, 3, 7, 16)
        return [bool(backend(precise).mixer(x, layer, Direction()).isfinite().all()) for precise in (False, True)]


def network(precise, **config):
    torch.manual_seed(0)
    model = shaken(HiMamba(HiMambaConfig(scales=(2,), **config)))
    image = torch.rand(2, 3, 3, 5).to(DEVICE).requires_grad_()
    return errors(lambda ops: model(image, 2, ops), {"image": image, **dict(model.named_parameters())}, precise)


def trained_agreement(height, width):
    """The PSNR of S on a piece of a photograph, against the reference."""
    from himamba_cli.kernels.gpu import scan
    from himamba_cli.pictures.reading import read_rgb

    model = HiMamba(SIZES["S"])
    model.load_state_dict(load_file(bundled("weights") / "himamba-s.safetensors"))
    photograph = torch.from_numpy(read_rgb(bundled("samples") / "astronaut.png")).permute(2, 0, 1)[None] / 255
    image = photograph[..., 60::8, 160::8][..., :height, :width].to(DEVICE)
    whole = (
        {} if DEVICE.type == "cuda" else {"LANES": 1024, "FEWEST_STEPS": 99}
    )  # the interpreter's time goes by programs
    with torch.inference_mode(), mock.patch.dict(vars(scan), whole):
        difference = model.to(DEVICE)(image, 4, backend(False)) - model(image, 4)
    return float(-10 * difference.square().mean().log10())


def after_changes():
    """After each change to a layer or its input: the error, and whether the layer was folded again."""
    from himamba_cli.kernels.gpu import ffn
    from himamba_cli.kernels.gpu.folding import FoldCache

    FoldCache.has_trained = False
    torch.manual_seed(0)
    layer, ops, x = shaken(GatedFFN(8, 8)), backend(True), random(1, 2, 3, 8).detach()

    def observe(x):
        with torch.inference_mode(), mock.patch.object(ffn, "_fold", wraps=ffn._fold) as fold:
            return error(ops.gated_ffn(x, layer), REFERENCE.gated_ffn(x, layer)), fold.called

    seen = {"first": observe(x), "nothing": observe(x)}
    with torch.inference_mode():
        features = ops.gated_ffn(x, layer)
        features[..., 0] += 1
    seen["features in place"] = observe(features)
    with torch.no_grad():
        layer.conv.weight.mul_(2)
    seen["parameter in place"] = observe(x)
    layer.norm.bias.data = layer.norm.bias.data + 1
    seen["parameter replaced"] = observe(x)
    ops.gated_ffn(x, layer)
    layer.in_proj.weight.data.mul_(2)
    seen["uncounted, after training"] = observe(x)
    return seen


def graph_replay():
    """The error of a captured training step's gradients, replayed after the parameters changed."""
    torch.manual_seed(0)
    model, ops = shaken(HiMamba(HiMambaConfig(channels=24, depths=(2,), scales=(2,)))), backend(False)
    image, parameters = torch.rand(2, 3, 33, 47, device=DEVICE), list(model.parameters())

    def step(ops):
        return torch.cat(
            [x.flatten() for x in torch.autograd.grad(model(image, 2, ops).square().sum() / 100, parameters)]
        )

    with torch.cuda.device(DEVICE):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(ops)
        with torch.cuda.graph(graph, stream=stream):
            gradients = step(ops)
        with torch.no_grad():
            torch._foreach_mul_(parameters, 0.9)
        graph.replay()
        return error(gradients, step(REFERENCE))
