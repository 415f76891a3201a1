"""CUDA graphs. A small picture spends longer launching its kernels than running them, unless they are replayed."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

EAGER_RUNS = 2  # a capture costs several runs, so a shape must first show that it comes back
MOST_GRAPHS = 8
CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    source: Tensor
    result: Tensor


class Graphs:
    """The graphs share one pool of memory, which is safe because each result is copied out before the next replay."""

    def __init__(self, device: torch.device):
        self.stream = torch.cuda.Stream(device)
        self.runs: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, Recording] = {}
        self.capturable = True

    def run(self, function: Callable[[Tensor], Tensor], x: Tensor, settings: Hashable) -> Tensor:
        """`function(x)`, where `settings` stands for everything else that the function depends on."""
        key = (x.shape, settings)
        self.runs[key] += 1
        if key not in self.recordings and self.capturable and self.runs[key] > EAGER_RUNS:
            with CAPTURING:
                self._capture(function, x, key)
        if key not in self.recordings:
            return function(x)
        graph, source, result = self.recordings[key]
        source.copy_(x)
        graph.replay()
        return result.clone()

    def clear(self) -> None:
        self.recordings.clear()
        self.runs.clear()

    def _capture(self, function: Callable[[Tensor], Tensor], x: Tensor, key: Hashable) -> None:
        if len(self.recordings) == MOST_GRAPHS:
            self.clear()
        pool = next((recording.graph.pool() for recording in self.recordings.values()), None)
        with torch.inference_mode(False):  # or only callers in that mode could write to it
            graph, source = torch.cuda.CUDAGraph(), x.clone()
        torch.cuda.synchronize()
        # A capture that fails leaves its stream current; this outer block puts the caller's back.
        with torch.cuda.stream(self.stream):
            function(source)  # libraries set up each stream on first use, which a capture forbids
            try:
                # Other threads may use the GPU meanwhile, to convert frames.
                with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                    result = function(source)
            except RuntimeError:
                self.capturable = False
                return
        self.recordings[key] = Recording(graph, source, result)
