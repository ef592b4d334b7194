from functools import cache

import pytest


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Gives the folder of a small model of a kind."""
    from tests.support.families import tiny_model
    from tests.support.features import BUILDERS, LATENT

    every = LATENT | {"num_experts_per_tok": LATENT["n_routed_experts"]}
    builders = BUILDERS | {
        "every-expert": lambda folder, seed: tiny_model(folder, "deepseek_v3", seed=seed, **every)
    }

    @cache
    def build(kind, seed=0):
        folder = tmp_path_factory.mktemp(kind)
        builders[kind](folder, seed=seed)
        return folder

    return build


@pytest.fixture(params=["llama", "hybrid", "windowed", "latent"])
def folder(request, small):
    return small(request.param)
