import pytest


@pytest.fixture(scope="session")
def engine(trivial_weights):
    from himamba_cli.engine import Engine

    return Engine(trivial_weights, device="cpu", backend="reference")


@pytest.fixture
def convert(engine, tmp_path):
    """Doubles a file into another, named by its extension."""
    from himamba_cli.pictures.upscaling import upscale_file

    def call(source, suffix=None, **options):
        output = tmp_path / "out" / f"{source.stem}{suffix or source.suffix}"
        sized = options if options.keys() & {"width", "height"} else {"scale": 2} | options
        return upscale_file(engine, source, output, overwrite=True, **sized)

    return call
