"""Everything that one run of `himamba bench` measures."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from himamba_cli.evaluation.attribution import Attribution
from himamba_cli.evaluation.published import Published, published
from himamba_cli.evaluation.quality import Quality
from himamba_cli.evaluation.speed import Speed


@dataclass
class Report:
    environment: dict[str, Any]
    parameters: dict[str, int]
    jpeg: int | None
    ensemble: bool
    quality: list[Quality] = field(default_factory=list)
    speed: list[Speed] = field(default_factory=list)
    attribution: list[Attribution] = field(default_factory=list)
    multiply_adds_per_pixel: dict[tuple[str, int], float] = field(default_factory=dict)  # by model and scale

    def published(self) -> list[Published]:
        """The figures that ours compare with: those of whole standard sets, on clean inputs of our own reduction."""
        scored = [x for x in self.quality if x.dataset.standard and x.dataset.scale is None and self.jpeg is None]
        return [row for case in dict.fromkeys((x.dataset.name, x.scale) for x in scored) for row in published(*case)]

    def multiply_adds(self, speed: Speed) -> int | None:
        per_pixel = self.multiply_adds_per_pixel.get((speed.job.model, speed.job.scale))
        return round(per_pixel * speed.job.width * speed.job.height) if per_pixel else None

    def to_json(self) -> str:
        quality = [
            {"model": x.model, "dataset": x.dataset.name, "scale": x.scale}
            | asdict(x.mean)
            | {"luma": x.dataset.protocol(x.scale).luma, "jpeg": self.jpeg}
            | {"ensemble": self.ensemble and x.model in self.parameters}
            | {"items": {name: asdict(score) for name, score in x.items.items()}}
            for x in self.quality
        ]
        speed = [
            asdict(x.job)
            | {"ms": x.ms, "min_ms": min(x.times), "max_ms": max(x.times), "runs": len(x.times)}
            | {"megapixels_per_second": x.megapixels_per_second, "peak_mb": x.peak_mb}
            | {"parameters": self.parameters[x.job.model], "multiply_adds": self.multiply_adds(x)}
            for x in self.speed
        ]
        whole = {
            "environment": self.environment,
            "quality": quality,
            "speed": speed,
            "published": [asdict(x) for x in self.published()],
            "attribution": [{"model": x.model, "diffusion_index": x.diffusion_index} for x in self.attribution],
        }
        return json.dumps(whole, indent=2)
