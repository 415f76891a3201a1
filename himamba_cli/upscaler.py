"""The engine for Python programs: a file, a Pillow image, an array or a tensor in, and the same kind out."""

from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from himamba_cli.engine import Engine
from himamba_cli.engine.engine import shape_of
from himamba_cli.engine.rows import collected
from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.pictures.settings import Settings

PEAKS = {torch.uint8: 255, torch.uint16: 65535}
NO_PEAK = "cannot tell what is white in {}; give uint8, uint16, or floats from 0 to 1"
DEEP_MODES = ("F", "I;16", "I;16L", "I;16B", "I;16N")


class Upscaler(Engine):
    """
    >>> upscale = Upscaler("S-photo")
    >>> upscale("photo.jpg", 4)  # writes photo_x4.jpg
    >>> upscale(array, width=1920)
    """

    @overload
    def __call__(self, picture: str | PathLike[str], scale: float | None = None, **options: Any) -> Path: ...
    @overload
    def __call__(self, picture: Image.Image, scale: float | None = None, **options: Any) -> Image.Image: ...
    @overload
    def __call__(self, picture: np.ndarray, scale: float | None = None, **options: Any) -> np.ndarray: ...
    @overload
    def __call__(self, picture: Tensor, scale: float | None = None, **options: Any) -> Tensor: ...

    def __call__(self, picture: Any, scale: float | None = None, **options: Any) -> Any:
        """Enlarge by `scale` (4 if nothing is given), or to `width`, `height` or both. `wrap` is for textures.

        A file is written as `himamba upscale` writes it, and also takes `output`, `overwrite`, `quality` and `strip`.
        """
        if isinstance(picture, str | PathLike):
            from himamba_cli.pictures.upscaling import upscale_file

            return upscale_file(self, Path(picture), scale=scale, **options)
        if isinstance(picture, Image.Image):
            return self._image(picture, scale, **options)
        if isinstance(picture, np.ndarray):
            return self._array(picture, scale, **options)
        if isinstance(picture, Tensor):
            return self._tensor(picture, scale, **options)
        raise UsageError(f"cannot upscale a {type(picture).__name__}; give a path, Pillow image, array or tensor")

    def _image(self, image: Image.Image, scale: float | None, **options: Any) -> Image.Image:
        image = in_plain_mode(image)
        result = Image.fromarray(self._array(np.asarray(image), scale, **options))
        result.info = {key: image.info[key] for key in ("icc_profile", "gamma", "exif") if key in image.info}
        if "dpi" in image.info:
            ratios = (new / old for new, old in zip(result.size, image.size, strict=True))
            result.info["dpi"] = tuple(dpi * ratio for dpi, ratio in zip(image.info["dpi"], ratios, strict=True))
        return result

    def _array(self, array: np.ndarray, scale: float | None, **options: Any) -> np.ndarray:
        if array.ndim == 2:
            return self._array(array[..., None], scale, **options)[..., 0]
        if array.ndim not in (3, 4) or array.shape[-1] > 4:
            raise UsageError(f"an array of shape {array.shape} is not ([batch,] height, width[, 1 to 4 channels])")
        if array.dtype.kind not in "uf" or array.itemsize > 8:
            raise UsageError(NO_PEAK.format(array.dtype))
        pixels = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        return self._tensor(pixels.movedim(-1, -3), scale, **options).movedim(-3, -1).contiguous().numpy()

    def _tensor(
        self,
        pixels: Tensor,
        scale: float | None,
        *,
        width: int | None = None,
        height: int | None = None,
        wrap: bool = False,
        precise: bool | None = None,
    ) -> Tensor:
        images = pixels.detach()[(None,) * (4 - pixels.ndim)]
        if pixels.ndim not in (2, 3, 4) or images.shape[1] > 4 or not pixels.numel():
            raise UsageError(
                f"a tensor of shape {tuple(pixels.shape)} is not ([[batch,] 1 to 4 channels,] height, width)"
            )
        peak = peak_of(pixels)
        size = Settings(scale=scale, width=width, height=height).size_for((images.shape[2], images.shape[3]))
        precise = pixels.dtype == torch.uint16 if precise is None else precise

        layout = torch.channels_last if images.stride(1) == 1 else torch.contiguous_format

        # Whole numbers are converted on the device, so that only they cross to it and back.
        def as_floats(part: Tensor) -> Tensor:
            return part if peak == 1 else part.to(self.device).float().div_(peak)

        def as_given(result: Tensor) -> Tensor:
            result = result if peak == 1 else result.mul_(peak).round_().to(pixels.dtype, memory_format=layout)
            return result.to(pixels.device).to(pixels.dtype)

        def read(top: int, bottom: int) -> Tensor:
            return as_floats(images[0, :, top:bottom])

        if len(images) > 1:
            return as_given(self.upscale(as_floats(images), size, wrap=wrap, precise=precise))
        # In floats, the whole of a large photograph's result is more than most GPUs hold.
        strips = self.strips(read, shape_of(images)[1:], size, wrap=wrap, precise=precise)
        return collected((as_given(strip[None]) for strip in strips), size[0])[(0,) * (4 - pixels.ndim)]


def peak_of(pixels: Tensor) -> int:
    if pixels.dtype in PEAKS:
        return PEAKS[pixels.dtype]
    if not pixels.is_floating_point():
        raise UsageError(NO_PEAK.format(pixels.dtype))
    low, high = pixels.detach().aminmax()
    if low < -0.5 or high > 1.5:  # an earlier resize may overshoot, but not by this much
        raise HimambaError(f"floats must run from 0 to 1, and these run from {low:.3g} to {high:.3g}; rescale them")
    return 1


def in_plain_mode(image: Image.Image) -> Image.Image:
    """Grey or RGB, with straight alpha if it has any."""
    if image.mode == "CMYK" and "icc_profile" in image.info:
        from PIL import ImageCms

        converted = ImageCms.profileToProfile(
            image, BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
        assert converted is not None
        converted.info = image.info | converted.info
        return converted
    if image.mode == "I":
        if (np.asarray(image) >> 16).any():
            raise HimambaError("an image of mode I must run from 0 to 65535; rescale it")
        return image.convert("I;16")
    if image.mode in DEEP_MODES:
        return image
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    return image.convert(f"{mode}A" if image.has_transparency_data else mode)
