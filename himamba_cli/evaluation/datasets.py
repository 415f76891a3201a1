"""What `--data` can mean, and the inputs and ground truth that come of it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.bicubic import crop_to_multiple, reduce
from himamba_cli.evaluation.downloads import ARCHIVES
from himamba_cli.evaluation.metrics import SSIM_WINDOW, to_levels
from himamba_cli.evaluation.pairs import INPUT_NAMES, TRUTH_NAMES, pair_files
from himamba_cli.evaluation.standard_sets import Protocol, StandardSet, standard_set
from himamba_cli.pictures.finding import find_pictures, in_number_order, is_picture
from himamba_cli.pictures.reading import read_rgb

Pair = tuple[Path | None, Path]  # the input, unless it is to be made by reduction, and the truth
SAME_SCENE = 0.8  # the least correlation between the thumbnails of two frames in a row


@dataclass(frozen=True)
class Item:
    """A picture, a clip of pictures, or a video file."""

    name: str
    files: tuple[Pair, ...]
    video_file: bool = False

    @property
    def moving(self) -> bool:
        return self.video_file or len(self.files) > 1


@dataclass(frozen=True)
class Dataset:
    name: str
    items: tuple[Item, ...]
    scale: int | None = None  # of paired inputs
    standard: StandardSet | None = None  # if this is the whole of one

    def protocol(self, scale: int) -> Protocol:
        if scale == 1:
            return Protocol(luma=False, border=False)
        return self.standard.protocol if self.standard else Protocol()


def open_dataset(path: Path, inputs: Path | None = None) -> Dataset:
    """A folder of pictures, of frames or of clips' folders, paired or not; or one picture or video."""
    if path.is_file():
        if inputs:
            raise HimambaError(f"{path}: --inputs goes with a folder of ground truth, and this is a file")
        if path.suffix.lower() in ARCHIVES:
            raise HimambaError(f"{path}: this is an archive; unpack it, and give --data the folder")
        return Dataset(path.name, (Item(path.name, ((None, path),), video_file=not is_picture(path)),))
    pairs: list[Pair] = [*pair_files(inputs, path)] if inputs else _find_pairs(path)
    if not pairs:
        raise HimambaError(f"{path}: no pictures in this folder; give --data a folder of ground truth")
    unpaired = [truth for given, truth in pairs if given is None]
    if 0 < len(unpaired) < len(pairs):
        raise HimambaError(f"{unpaired[0]}: has no input, though the others in {path} do; add it, or move this picture")

    place = path.resolve()
    name = (place.parent if place.name.casefold() in TRUTH_NAMES else place).name
    standard = standard_set(name)
    if standard and len(pairs) != standard.pictures:
        standard = None

    by_folder: dict[Path, list[Pair]] = {}
    for pair in sorted(pairs, key=lambda pair: in_number_order(pair[1])):
        by_folder.setdefault(pair[1].parent, []).append(pair)
    items = []
    for folder, files in by_folder.items():
        if standard.video if standard else _are_frames([truth for _, truth in files]):
            items.append(Item("/".join(folder.relative_to(path).parts) or name, tuple(files)))
        else:
            items += [Item(pair[1].relative_to(path).as_posix(), (pair,)) for pair in files]
    return Dataset(standard.name if standard else name, tuple(items), _scale_of(*pairs[0]), standard)


def passed_over(dataset: Dataset, path: Path) -> list[Path]:
    used = {file for item in dataset.items for pair in item.files for file in pair}
    return [file for file in find_pictures(path) if file not in used] if path.is_dir() else []


def read_item(item: Item, scale: int, jpeg: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each frame's input, in [0, 1], and its truth, in uint8 and cropped to a multiple of the scale."""
    first = None
    for given, path, whole in _truths(item):
        first = whole if first is None else first
        if whole.shape != first.shape:
            raise HimambaError(f"{path}: is {_size(whole)}, but the frames before it are {_size(first)}")
        truth, least = crop_to_multiple(whole, scale), SSIM_WINDOW + 2 * scale
        if min(truth.shape[1:]) < least:
            raise HimambaError(f"{path}: {_size(whole)} is too small to score at x{scale}; leave it out")
        low = read_picture(given) / 255 if given else reduce(truth / 255, scale)
        if (low.shape[1] * scale, low.shape[2] * scale) != truth.shape[1:]:
            raise HimambaError(f"{given}: is {_size(low)}, which at x{scale} does not fit {path} ({_size(whole)})")
        yield (low if jpeg is None else _through_jpeg(low, jpeg)), truth


def read_picture(source: Path | bytes) -> Tensor:
    return torch.from_numpy(read_rgb(source)).permute(2, 0, 1)


def _truths(item: Item) -> Iterator[tuple[Path | None, Path, Tensor]]:
    for given, path in item.files:
        if item.video_file:
            from himamba_cli.video.reading import read_rgb_frames

            yield from ((None, path, torch.from_numpy(frame).permute(2, 0, 1)) for frame in read_rgb_frames(path))
        else:
            yield given, path, read_picture(path)


def _find_pairs(folder: Path) -> list[Pair]:
    """Beside a folder such as HR, one such as LR holds its inputs, and all else is some other copy of them."""
    folders = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    truths, inputs = (
        next((path for path in folders if path.name.casefold() in names), None) for names in (TRUTH_NAMES, INPUT_NAMES)
    )
    if truths and inputs and not any(inputs.glob("[xX][2348]")):  # LR/X2 and so on hold the reductions that we make
        return [*pair_files(inputs, truths)]
    if truths:
        return [(None, path) for path in find_pictures(truths)]
    pictures = find_pictures(folder, recursive=False)
    own: list[Pair] = [(None, path) for path in _without_reductions(pictures)]
    inner = (path for path in _without_reductions(folders) if not folder.resolve().is_relative_to(path.resolve()))
    return own + [pair for path in inner for pair in _find_pairs(path)]


def _without_reductions(paths: list[Path]) -> list[Path]:
    """baby_LR.png is a copy of baby_HR.png, as DIV2K_valid_LR_bicubic is of DIV2K_valid_HR."""
    reductions = tuple(path.stem.removesuffix("HR") + "LR" for path in paths if path.stem.endswith("_HR"))
    return [path for path in paths if not path.stem.startswith(reductions)]


def _are_frames(paths: list[Path]) -> bool:
    """Frames differ in name only by a number, as a camera's photographs do, and also look alike."""
    if len(paths) < 2 or len({re.sub(r"\d+", "0", path.stem) for path in paths}) > 1:
        return False
    probes = range(0, len(paths) - 1, math.ceil((len(paths) - 1) / 5))
    return fmean(_likeness(paths[i], paths[i + 1]) > SAME_SCENE for i in probes) > 0.5


def _likeness(*paths: Path) -> float:
    pictures = [read_picture(path) for path in paths]
    if pictures[0].shape != pictures[1].shape:  # scanned pages look alike too
        return 0
    first, second = (F.adaptive_avg_pool2d(picture.float(), 8).flatten() for picture in pictures)
    return F.cosine_similarity(first - first.mean(), second - second.mean(), 0).item()


def _scale_of(given: Path | None, truth: Path) -> int | None:
    return max(round(read_picture(truth).shape[1] / read_picture(given).shape[1]), 1) if given else None


def _through_jpeg(image: Tensor, quality: int) -> Tensor:
    file = BytesIO()
    Image.fromarray(to_levels(image).permute(1, 2, 0).numpy()).save(file, "JPEG", quality=quality)
    return read_picture(file.getvalue()) / 255


def _size(image: Tensor) -> str:
    return f"{image.shape[-1]}x{image.shape[-2]}"
