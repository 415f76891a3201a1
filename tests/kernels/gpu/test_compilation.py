"""S's kernels, compiled for GPUs that need not be here. `compilation.py`, run by itself, takes every width."""

import os
import sys
from importlib.util import find_spec

import pytest
import torch
from kernels.gpu.compilation import SHARED_LIMITS, compile_for

pytestmark = pytest.mark.skipif(
    not find_spec("triton") or "TRITON_INTERPRET" in os.environ, reason="needs triton's compiler"
)


@pytest.mark.parametrize("gpu", [75, 86, 90])
def test_kernels_fit_and_serve_every_size(gpu):
    kernels, *later = compile_for(gpu, "S-local", [(1, 5, 7), (1, 1, 1), (3, 16, 16), (1, 1, 17)])
    products = {"slide_select", "_slide_gate", "_slide_backward"} if gpu >= 80 else {"select", "_gate"}
    assert products | {"_replay", "merge", "replay_backward", "merge_backward"} <= {k.name for k in kernels}
    assert [k for k in kernels if k.shared > SHARED_LIMITS[gpu] or k.spilled > 256] == []
    assert [k for k in kernels if k.name == "_replay" and k.conversions] == []
    assert gpu < 80 or all(k.tensor_cores for k in kernels if k.name in products | {"merge"})
    assert later == [[], [], []]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton for Windows brings a compiler")
@pytest.mark.parametrize("missing", ["C compiler", "Python's headers", "cannot launch kernels"])
def test_a_machine_that_cannot_launch_says_why(missing, monkeypatch, tmp_path):
    from himamba_cli.kernels.gpu import launch

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", "" if missing == "C compiler" else "cc")
    monkeypatch.setattr(launch.sysconfig, "get_path", lambda *_: str(tmp_path))
    if missing != "Python's headers":
        (tmp_path / "Python.h").touch()
    reason = launch.launch_obstacle.__wrapped__(torch.device("cuda", 99))
    assert missing in reason and "\n" not in reason
