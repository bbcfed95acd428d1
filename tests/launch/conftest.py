import pytest

from support import train


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """An unbroken run of the probe task in one process. Tests only read it."""
    folder = tmp_path_factory.mktemp("alone")
    train(folder, "task=probe", "dist=single").ok()
    return folder
