from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of reference code and outside test files, beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder
