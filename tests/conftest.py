import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Tests neither read nor fill the user's caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HIMAMBA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of reference code and outside test files, beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def trivial_weights(tmp_path_factory):
    """A file for `-m` that interpolates bilinearly."""
    from stand_ins import trivial_network

    from himamba_cli.models.weights import save_weights

    path = tmp_path_factory.mktemp("weights") / "trivial.safetensors"
    save_weights(trivial_network(), path)
    return path


@pytest.fixture
def himamba(capsys):
    """Runs a command line in this process. The result has `status`, `out` and `err`."""
    from himamba_cli.commands.app import run

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call
