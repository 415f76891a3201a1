"""Grey and alpha, from a network that knows only RGB. Pictures have 1 (grey), 2, 3 or 4 channels; alpha is straight."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Enlarge = Callable[[Tensor], Tensor]
FAINT = 1 / 8  # of the alpha around it: such a pixel's colour is as good as hidden


def has_alpha(images: Tensor) -> bool:
    return images.shape[1] in (2, 4)


def around(x: Tensor, reach: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combines each pixel with the eight that are `reach` away."""
    x = F.pad(x, (reach,) * 4, "replicate")
    for dim in (2, 3):
        before, own, after = (x.narrow(dim, step * reach, x.shape[dim] - 2 * reach) for step in range(3))
        x = combine(combine(before, own), after)
    return x


def bled(colour: Tensor, alpha: Tensor) -> Tensor:
    """Whatever colour is hidden gives way to the visible colours nearby, up to 7 pixels out, and to black beyond."""
    for reach in (1, 2, 4):
        sums = around(torch.cat([colour * alpha, alpha], 1), reach, torch.add) / 9
        nearby = sums[:, -1:].clamp(min=1e-20)
        trust = (alpha / (FAINT * nearby)).clamp(max=1) if reach == 1 else alpha.sign()
        colour, alpha = torch.lerp(sums[:, :-1] / nearby, colour, trust), torch.maximum(alpha, sums[:, -1:])
    return colour


def enlarge_colour(enlarge: Enlarge, colour: Tensor) -> Tensor:
    return enlarge(colour) if colour.shape[1] == 3 else enlarge(colour.expand(-1, 3, -1, -1)).mean(1, keepdim=True)


def distinct(masks: Tensor, wanted: list[bool]) -> tuple[list[int], list[int]]:
    """Which of the wanted masks repeat no other, and each mask's place among those. Icons often share an outline."""
    places: dict[bytes, int] = {}
    keys = [mask.tobytes() if is_wanted else b"" for mask, is_wanted in zip(masks.cpu().numpy(), wanted, strict=True)]
    chosen: list[int] = []
    for index, key in enumerate(keys):
        if key and key not in places:
            places[key] = len(chosen)
            chosen.append(index)
    return chosen, [places.get(key, 0) for key in keys]


def enlarge_channels(enlarge: Enlarge, images: Tensor, scale: int, keep: slice | None) -> Tensor:
    """With `keep`, the batch is a clip, of which `enlarge` gives only those frames."""
    if not has_alpha(images):
        return enlarge_colour(enlarge, images)
    colour, alpha, kept = images[:, :-1], images[:, -1:], keep or slice(None)
    highest, lowest = around(alpha[kept], 1, torch.maximum), around(alpha[kept], 1, torch.minimum)
    colour = enlarge_colour(enlarge, colour if alpha.amin() == 1 else bled(colour, alpha))
    if lowest.amin() == 0:
        # Two pixels of bled colour stay, for whoever filters the result. Beyond them, black compresses best.
        colour *= F.interpolate(around(highest, 1, torch.maximum).sign(), scale_factor=scale)

    # Alpha goes through the network as a grey picture, for edges as sharp as the colour's. Where it is level it stays.
    result, sloped = F.interpolate(alpha[kept], scale_factor=scale), highest != lowest
    if sloped.any():
        if keep is None:
            chosen, places = distinct(alpha, sloped.flatten(1).any(1).tolist())
            sharp = enlarge_colour(enlarge, alpha[chosen])[places]
        else:
            sharp = enlarge_colour(enlarge, alpha)
        result.lerp_(sharp, F.interpolate(sloped.float(), scale_factor=scale))
    return torch.cat([colour, result], 1)


def premultiplied(images: Tensor) -> Tensor:
    """For resizing, in which a pixel's colour should count as much as it shows."""
    if not has_alpha(images):
        return images
    images = images.clamp(0, 1)
    images[:, :-1] *= images[:, -1:]
    return images


def straightened(images: Tensor) -> Tensor:
    """Undoes `premultiplied`, in place."""
    if has_alpha(images):
        images[:, :-1].div_(images[:, -1:]).nan_to_num_()
    return images


def settled(images: Tensor) -> Tensor:
    """Clamped, and with alpha on the 16-bit grid, so that the rounding of a resize leaves opaque exactly 1."""
    images = images.clamp(0, 1)
    if has_alpha(images):
        images[:, -1].mul_(65535).round_().div_(65535)
    return images
