"""Choosing a device on machines with a GPU, for which torch's answers are stood in."""

import pytest
import torch

from himamba_cli.engine import device
from himamba_cli.errors import HimambaError

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    """Gives the machine a GPU, on which the first kernel raises `error` and Triton meets `obstacle`."""

    def install(error=None, obstacle=None):
        def ones(_, device):
            if error:
                raise error
            return type("Tensor", (), {"device": GPU})

        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(device, "obstacle", lambda *_: obstacle)
        monkeypatch.setattr(device, "usable_backends", lambda _: ["reference"])

    device.warn_once.cache_clear()
    return install


def test_a_working_gpu_is_taken_in_silence(gpu, caplog):
    gpu()
    assert (device.choose_device(None), device.choose_device(None, "cpu")) == (GPU, CPU)
    assert not caplog.messages


def test_falling_from_triton_is_told_once_with_its_cure(gpu, caplog):
    gpu(obstacle="needs a C compiler; install gcc, or use --backend auto")
    assert device.choose_device(None, "reference") == GPU and not caplog.messages
    assert device.choose_device(None) == device.choose_device("cuda") == GPU
    assert caplog.messages == [
        "warning: cuda:0 runs the much slower reference backend, because triton needs a C compiler; install gcc"
    ]


@pytest.mark.parametrize(
    ("cause", "cure"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "install a build of torch"),
        ("CUDA error: out of memory", "close other programs"),
    ],
)
def test_a_gpu_that_torch_cannot_use_gives_way_to_the_cpu_unless_named(gpu, caplog, cause, cure):
    gpu(error=RuntimeError(f"{cause}\nFor debugging consider..."))
    assert device.choose_device(None) == CPU
    (line,) = caplog.messages
    assert cause in line and cure in line and "\n" not in line
    with pytest.raises(HimambaError, match=cure):
        device.choose_device("cuda")
