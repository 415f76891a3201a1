import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from stand_ins import tiny_network

from himamba_cli.errors import HimambaError
from himamba_cli.models.weights import load_weights, save_weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def refusal(path):
    with pytest.raises(HimambaError) as caught:
        load_weights(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ") and "\n" not in message
    return message


def write(path, config=None, tensors=None, **fields):
    config = json.dumps({"channels": 16, "depths": [4]} | (config or {})) if not isinstance(config, str) else config
    metadata = {"format": "1", "architecture": "hi-mamba", "config": config} | fields
    save_file(tiny_network().state_dict() | (tensors or {}), path, metadata)


def test_weights_come_back_as_they_were_saved(path):
    network = tiny_network((1, 4))
    save_weights(network, path)
    before = torch.get_rng_state()
    loaded = load_weights(path)
    assert loaded.config == network.config
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_format_1_needs_only_what_differs_from_size_s(path):
    write(path)
    assert load_weights(path).config == tiny_network().config


def test_weights_too_large_for_half_precision_are_not_saved(path):
    network = tiny_network()
    network.conv.bias.data[0] = 1e6
    with pytest.raises(HimambaError, match="not written"):
        save_weights(network, path, torch.float16)
    assert not path.exists()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "not a weights file"),
        (b"<html>Not found</html>", "not a weights file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({"params": 1}), "pickle"),
        (b"PK\x03\x04" + bytes(99), "pickle"),
    ],
)
def test_files_of_other_kinds(path, contents, cause):
    path.write_bytes(contents)
    assert cause in refusal(path)


@pytest.mark.parametrize("length", [20, 20000, -1])
def test_a_file_cut_short(path, length):
    write(path)
    path.write_bytes(path.read_bytes()[:length])
    assert "cut short" in refusal(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": "2"}, "newer himamba"),
        ({"format": "pt"}, "another program's"),
        ({"architecture": "esrgan"}, "unknown architecture"),
        ({"config": "{"}, "damaged"),
        ({"config": {"colour": 1}}, "colour"),
        ({"config": {"channels": 17}}, "do not match"),
        ({"config": {"channels": 200000}}, "do not match"),
        ({"config": {"depths": [10**9]}}, "do not match"),
        ({"config": {"channels": -1}}, "config"),
        ({"config": {"channels": 0, "depths": [10**9]}}, "no width"),
        ({"config": {"ffn_ratio": 1e300}}, "config"),
        ({"config": {"region": 0}}, "region"),
        ({"config": {"scales": []}}, "scales"),
        ({"tensors": {"conv.bias": torch.full((16,), torch.nan)}}, "NaN"),
        ({"tensors": {"extra": torch.zeros(1)}}, "do not match"),
    ],
)
def test_bad_contents(path, change, cause):
    write(path, **change)
    assert cause in refusal(path)
