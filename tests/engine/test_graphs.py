"""What is recorded and when, with a stand-in for CUDA's graphs. `test_runner.py` replays real ones on a GPU."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from stand_ins import trivial_network

from himamba_cli.engine import Engine
from himamba_cli.engine.graphs import MOST_GRAPHS, Graphs


@pytest.fixture
def engine(monkeypatch):
    """A replay runs the network again, from the tensor that it read and into the one that it gave."""
    engine, calls = Engine(trivial_network(), device="cpu", backend="reference"), []
    engine.network.register_forward_hook(lambda _, inputs, result: calls.append((inputs, result)))

    class Graph:
        def replay(self):
            inputs, result = self.call
            result.data.copy_(engine.network.forward(*inputs))

        def pool(self):
            return None

    @contextmanager
    def capture(graph, *_, **__):
        yield
        graph.call = calls[-1]
        graph.call[1].fill_(torch.nan)  # a capture computes nothing

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "Stream": str, "stream": nullcontext, "synchronize": int}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    engine._runner.graphs = Graphs(engine.device)
    return engine


def test_each_picture_keeps_its_own_result_in_and_out_of_inference_mode(engine):
    pictures, plain = torch.rand(6, 1, 3, 5, 7), Engine(trivial_network(), device="cpu", backend="reference")
    with torch.inference_mode():
        results = [engine.upscale(x, (10, 14)) for x in pictures[:4]]
    results += [engine.upscale(x, (10, 14)) for x in pictures[4:]]
    torch.testing.assert_close(results, [plain.upscale(x, (10, 14)) for x in pictures])
    assert [precise for _, (_, precise) in engine._runner.graphs.recordings] == [False]


def test_graphs_together_hold_no_more_than_one_pass_may(engine):
    engine._runner.affordable = MOST_GRAPHS * 30 * 30
    for side in (20, 40) * 3:
        engine.upscale(torch.rand(1, 3, side, side), (2 * side, 2 * side))
    assert [shape[-1] for shape, _ in engine._runner.graphs.recordings] == [28]
