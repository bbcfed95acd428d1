import functools

import pytest

pytest.register_assert_rewrite("engine.toys")


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The folder of a finished toy run, made once for all tests that ask for it. Only read it."""
    from engine import toys

    @functools.cache
    def run(ranks, *overrides):
        folder = tmp_path_factory.mktemp("unbroken")
        toys.train(folder, ranks, *overrides).ok()
        return folder

    return run
