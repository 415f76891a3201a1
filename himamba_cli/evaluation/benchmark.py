"""One run of `himamba bench`: the models, and each kind of measurement over all of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from himamba_cli.engine import Engine
from himamba_cli.errors import HimambaError
from himamba_cli.evaluation import cost
from himamba_cli.evaluation.attribution import STEPS, Scene, attribute
from himamba_cli.evaluation.datasets import Dataset, open_dataset, passed_over
from himamba_cli.evaluation.environment import environment
from himamba_cli.evaluation.quality import Quality, baseline_name, measure_quality
from himamba_cli.evaluation.report import Report
from himamba_cli.evaluation.speed import backends_to_compare, measure_speeds
from himamba_cli.evaluation.standard_sets import STANDARD_SETS, fetch, standard_set
from himamba_cli.evaluation.timing import FRAMES, STOCK, Job, panning_shot
from himamba_cli.files import bundled
from himamba_cli.kernels import obstacle
from himamba_cli.models.catalogue import load_model
from himamba_cli.models.network import is_size

USUAL_SCALE = 4


class Listener(Protocol):
    def begin(self, stage: str, total: int | None) -> None: ...
    def advance(self, steps: int = 1) -> None: ...
    def note(self, message: str) -> None: ...
    def failed(self, error: HimambaError) -> None: ...


class Benchmark:
    def __init__(
        self,
        models: Sequence[str],
        listener: Listener,
        *,
        device: str | None,
        backend: str,
        tile: int | None,
        ensemble: bool,
        jpeg: int | None,
    ):
        self.listener, self.tile = listener, tile
        self.engines: dict[str, Engine] = {}
        self.untrained: list[str] = []
        for model in dict.fromkeys(models):
            try:
                network = load_model(model)
            except HimambaError:
                if not is_size(model):
                    raise
                network = load_model(model, allow_untrained=True)
                self.untrained.append(model)
            self.engines[model] = Engine(network, device=device, backend=backend, tile=tile, ensemble=ensemble)
        self.device = self.engines[models[0]].device
        sizes = {model: cost.parameters(engine.network) for model, engine in self.engines.items()}
        self.report = Report(environment(self.device), sizes, jpeg, ensemble)

    @property
    def usual_scale(self) -> int:
        return min(USUAL_SCALE, *(max(engine.network.config.scales) for engine in self.engines.values()))

    def cases(self, specs: Sequence[str], inputs: Path | None, scales: Sequence[int]) -> list[tuple[Dataset, int]]:
        """Each data set at each scale. A path wins over a standard set of that name; with neither, the samples."""
        datasets: dict[str, Dataset] = {}
        for spec in dict.fromkeys(specs):
            path = Path(spec) if Path(spec).exists() else self._fetch(spec)
            dataset = open_dataset(path, inputs)
            if not dataset.standard and (others := passed_over(dataset, path)):
                self.listener.note(
                    f"Passed over {len(others):,} of the pictures, such as {others[0]}: "
                    "they lie beside ground truth, and are taken for copies of it."
                )
            dataset = replace(dataset, name=spec) if dataset.name in datasets else dataset
            datasets[dataset.name] = dataset
        return [
            (dataset, scale)
            for dataset in datasets.values() or [open_dataset(bundled("samples"))]
            for scale in scales or [dataset.scale or self.usual_scale]
        ]

    def score(self, cases: Sequence[tuple[Dataset, int]]) -> None:
        for model in self.untrained:
            self.listener.note(f"{model} has no trained weights, so it gets no quality figure.")
        trained = {model: engine for model, engine in self.engines.items() if model not in self.untrained}
        if not trained:
            return
        possible = []
        for dataset, scale in cases:
            if scale > 1 or dataset.scale or self.report.jpeg:
                possible.append((dataset, scale))
            else:
                self.listener.note(f"{dataset.name} has nothing to restore at x1: give paired folders, or --jpeg.")
        # The baselines are quick and read every file, so a bad one is found before any model has run.
        baselines = [self._score(baseline_name(scale), None, dataset, scale) for dataset, scale in possible]
        for case, baseline in zip(possible, baselines, strict=True):
            self.report.quality += [*(self._score(model, engine, *case) for model, engine in trained.items()), baseline]

    def time(self, scales: Sequence[int], sizes: Sequence[tuple[int, int]], compare: bool) -> None:
        if compare and (reason := obstacle("mamba-ssm", self.device)):
            self.listener.note(f"The stock baseline is left out: mamba-ssm {reason.partition(';')[0]}.")
        passes = 8 if self.report.ensemble else 1
        for model, engine in self.engines.items():
            frames = FRAMES if engine.network.temporal else 1
            for scale in scales:
                # Kernels are compiled here and cached, or the compiler would count towards the first row's memory.
                engine.upscale(panning_shot(1, 16, 16), (16 * scale, 16 * scale))
                native = scale in engine.network.config.scales
                per_pixel = passes * cost.multiply_adds_per_pixel(engine.network, scale) if native else 0
                self.report.multiply_adds_per_pixel[model, scale] = per_pixel
                for backend in backends_to_compare(self.device) if compare else [engine.ops.name]:
                    if backend in STOCK and (self.report.ensemble or not native):
                        continue
                    self.listener.begin(f"Timing {model} on {backend} at x{scale}", None)
                    job = Job(model, backend, str(self.device), 0, 0, scale, self.tile, self.report.ensemble)
                    try:
                        self.report.speed.extend(measure_speeds(job, sizes, frames, per_pixel))
                    except HimambaError as error:
                        self.listener.failed(error)

    def attribute(self, scene: Scene) -> None:
        if self.untrained:
            raise HimambaError(f"{self.untrained[0]}: has no trained weights, so its attribution map would be noise")
        for model, engine in self.engines.items():
            self.listener.begin(f"Attribution of {model}", STEPS)
            self.report.attribution.append(attribute(model, engine, scene, self.listener.advance))

    def _score(self, model: str, engine: Engine | None, dataset: Dataset, scale: int) -> Quality:
        frames = None if dataset.items[0].video_file else sum(len(item.files) for item in dataset.items)
        self.listener.begin(f"{model} on {dataset.name} at x{scale}", frames)
        return measure_quality(model, engine, dataset, scale, self.report.jpeg, self.listener.advance)

    def _fetch(self, name: str) -> Path:
        wanted = standard_set(name)
        if wanted is None:
            names = ", ".join(each.name for each in STANDARD_SETS)
            raise HimambaError(f"{name}: no such folder or test set; name a folder, or one of {names}")

        def progress(total: int | None) -> Callable[[int], None]:
            size = f"{total / 1e6:.0f} MB" if total else "size unknown"
            self.listener.note(f"Downloading {wanted.name} ({size}; {wanted.terms}) from {wanted.archive}")
            self.listener.begin(wanted.name, total)
            return self.listener.advance

        return fetch(wanted, progress)
