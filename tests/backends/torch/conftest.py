from functools import cache

import pytest


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Gives the folder of a small model of a kind."""
    from tests.support.features import BUILDERS

    @cache
    def build(kind, seed=0):
        folder = tmp_path_factory.mktemp(kind)
        BUILDERS[kind](folder, seed=seed)
        return folder

    return build


@pytest.fixture(params=["llama", "hybrid", "windowed", "latent"])
def folder(request, small):
    return small(request.param)
