"""What a recipe may say. `recipe_files.py` reads one, and docs/training.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

Lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Quality = Annotated[int, Field(ge=1, le=100)]
Names = Annotated[tuple[str, ...], OneOrMore]
Filter = Annotated[Literal["bicubic", "bilinear", "lanczos", "area", "nearest"], Lowered]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelSettings(Table):
    """Any other key is a field of the architecture's config."""

    model_config = ConfigDict(extra="allow")

    architecture: Annotated[Literal["hi-mamba", "vsrm"], Lowered] = "hi-mamba"
    size: str | None = None
    start: str | None = None
    frozen: Names = ()

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class DataSettings(Table):
    pictures: Names = ()
    pairs: tuple[str, str] | None = None  # the names of the folders of inputs and of targets
    shrink: Annotated[int, Field(ge=1, le=16)] = 1
    edges: bool = False
    drawings: Annotated[float, Field(ge=0, lt=1)] = 0
    colours: Share = 0
    held_out: Annotated[int, Field(ge=1)] = 8


class ClipSettings(Table):
    """docs/vsrm.md explains each key."""

    frames: Annotated[int, Field(ge=2)] = 6
    scored: Annotated[int, Field(ge=1)] | None = None  # the middle frames that the loss sees; all if None
    folders: bool = False  # whether a folder of pictures is a clip
    listed: str | None = None  # a file in the data's folder that names the only clips to use
    without: Names = ()
    shrink: Annotated[int, Field(ge=1, le=16)] = 1
    held_out: Annotated[int, Field(ge=1)] = 2
    stride: Annotated[int, Field(ge=1)] = 1
    stills: Share = 0
    shake: Share = 0
    cuts: Share = 0
    flow: Amount = 0
    h264_chance: Share = 0
    crf: tuple[Annotated[int, Field(ge=1, le=51)], Annotated[int, Field(ge=1, le=51)]] = (18, 34)


class BatchSettings(Table):
    size: Annotated[int, Field(ge=1)] = 32
    crop: Annotated[int, Field(ge=8)] = 64
    scales: Annotated[dict[Annotated[int, Field(ge=1, le=8)], Annotated[float, Field(gt=0)]], Field(min_length=1)] = {
        4: 1
    }
    parts: Annotated[int, Field(ge=1)] | None = None

    @field_validator("scales", mode="before")
    @classmethod
    def _by_number(cls, value: Any) -> Any:
        """4, [2, 4] and {x2 = 1, x4 = 3} all name scales."""
        if not isinstance(value, dict):
            value = dict.fromkeys(map(str, value if isinstance(value, list) else [value]), 1)
        return {str(scale).lower().removeprefix("x"): share for scale, share in value.items()}

    @model_validator(mode="after")
    def _holds_every_scale(self) -> Self:
        if self.size < len(self.scales):
            raise ValueError(f"a size of {self.size} cannot hold a crop of each of {len(self.scales)} scales")
        return self

    @property
    def counts(self) -> dict[int, int]:
        """How many crops each scale has: at least one, and otherwise as near its share as can be."""
        counts = dict.fromkeys(sorted(self.scales), 1)
        for _ in range(self.size - len(counts)):
            counts[max(counts, key=lambda scale: self.scales[scale] / (counts[scale] + 0.5))] += 1
        return counts


class DegradeSettings(Table):
    filters: Annotated[tuple[Filter, ...], OneOrMore, Field(min_length=1)] = ("bicubic",)
    blur_chance: Share = 0
    blur: Annotated[float, Field(ge=0, le=8)] = 0.9
    noise_chance: Share = 0
    noise: Amount = 10
    jpeg_chance: Share = 0
    webp_chance: Share = 0
    quality: tuple[Quality, Quality] = (30, 100)

    @model_validator(mode="after")
    def _one_codec(self) -> Self:
        if self.jpeg_chance + self.webp_chance > 1 + 1e-9:
            raise ValueError("jpeg_chance and webp_chance add up to more than 1")
        return self


class TeacherSettings(Table):
    model: str | None = None
    share: Share = 1
    cached: bool = False
    scales: Annotated[tuple[int, ...], OneOrMore] = ()  # those that are taught; all if empty


class LossSettings(Table):
    l1: Amount = 0
    charbonnier: Amount = 0
    frequency: Amount = 0
    frequency_charbonnier: Amount = 0
    perceptual: Amount = 0
    texture: Amount = 0
    perceptual_model: str = "timm/resnet50.a1_in1k"
    grid: Amount = 0
    adversarial: Amount = 0
    discriminator_channels: Annotated[int, Field(ge=1)] = 48
    discriminator_rate: Amount = 1e-4

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if not (self.l1 or self.charbonnier or self.frequency or self.frequency_charbonnier or self.perceptual):
            raise ValueError("no loss compares the output with its target; set l1 = 1")
        return self


class OptimiserSettings(Table):
    adam: Amount = 2e-4
    betas: tuple[Momentum, Momentum] = (0.9, 0.99)
    muon: Amount = 0
    decay: Amount = 0
    slow: Names = ("stem.*", "conv.*", "heads.*", "groups.?.conv.bias", "*.skip?")
    slow_share: Amount = 1
    clip: Amount = 0
    average: Momentum = 0
    warm_up: Annotated[int, Field(ge=0)] = 0
    schedule: Annotated[Literal["linear", "cosine", "halving", "constant"], Lowered] = "linear"


class BudgetSettings(Table):
    steps: Annotated[int, Field(ge=1)] | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.steps is None) == (self.minutes is None):
            raise ValueError("give either steps or minutes")
        return self

    def spent(self, step: int, seconds: float) -> float:
        """From 0 at the start to 1 at the end."""
        return min(step / self.steps if self.steps else seconds / (60 * (self.minutes or 0)), 1)


class ReportSettings(Table):
    minutes: Amount = 2  # between checkpoints
    crop: Annotated[int, Field(ge=24)] = 128  # of a held-out picture, in input pixels


class Recipe(Table):
    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    clips: ClipSettings = ClipSettings()
    batch: BatchSettings = BatchSettings()
    degrade: DegradeSettings = DegradeSettings()
    teacher: TeacherSettings = TeacherSettings()
    loss: LossSettings = LossSettings(l1=1)
    optimiser: OptimiserSettings = OptimiserSettings()
    budget: BudgetSettings
    report: ReportSettings = ReportSettings()

    @model_validator(mode="after")
    def _pairs_are_taken_as_they_are(self) -> Self:
        if self.data.pairs and len(self.batch.scales) > 1:
            raise ValueError("paired folders have one scale; set batch.scales to it")
        return self

    def cut_into(self, parts: int) -> Self:
        """This recipe with one of so many equal parts as its batch."""
        return self.model_copy(update={"batch": self.batch.model_copy(update={"size": self.batch.size // parts})})
