"""How many parts a batch must be cut into, for what the backward pass keeps to fit in memory."""

import torch
from torch import Tensor

from himamba_cli.engine.device import working_memory
from himamba_cli.errors import UsageError
from himamba_cli.kernels.reference import Backend
from himamba_cli.models.network import Network
from himamba_cli.training.recipe import Recipe

HOST_BYTES = 2 << 30  # the same everywhere, so that results are; larger parts make a CPU no faster
PROBE = 24  # pixels


def choose_parts(recipe: Recipe, network: Network, ops: Backend, processes: int) -> int:
    batch, device = recipe.batch, next(network.parameters()).device
    own, least = batch.size // processes, len(batch.scales)
    choices = [parts for parts in range(1, own // least + 1) if batch.size % (parts * processes) == 0]
    if not choices or batch.parts not in (None, *choices):
        pieces = processes * (batch.parts or 1)
        raise UsageError(
            f"batch.size = {batch.size} cannot be cut into {pieces} equal parts that hold every scale; "
            f"try {pieces * max(-(-batch.size // pieces), least)}"
        )
    if batch.parts:
        return batch.parts
    room = working_memory(device) * 3 // 2 if device.type == "cuda" else HOST_BYTES
    needed = own * batch.crop**2 * _bytes_per_pixel(recipe, network, ops, device)
    return next((parts for parts in choices if needed / parts <= room), choices[-1])


def _bytes_per_pixel(recipe: Recipe, network: Network, ops: Backend, device: torch.device) -> float:
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    scale, frames = max(recipe.batch.scales), [recipe.clips.frames] if network.temporal else []
    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        network(torch.zeros(1, *frames, 3, PROBE, PROBE, device=device), scale, ops)
    for parameter in network.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    # For each output pixel: the losses, about 200 values of ResNet-50, and both of the discriminator's passes.
    loss = recipe.loss
    values = (
        20 + 200 * bool(loss.perceptual or loss.texture) + 16 * loss.discriminator_channels * bool(loss.adversarial)
    )
    judged = 4 * values * scale**2 * (frames or [1])[0]
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) / PROBE**2 + judged
