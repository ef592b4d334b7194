import pytest


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    from tests.support.families import tiny_model
    from tests.support.features import BUILDERS, LATENT, small_models

    def latent(**changes):
        return lambda folder, seed: tiny_model(folder, "deepseek_v3", seed=seed, **LATENT | changes)

    untippable = {
        "latent-every-expert": latent(num_experts_per_tok=LATENT["n_routed_experts"]),
        "latent-dense": latent(first_k_dense_replace=99, q_lora_rank=32),
    }
    return small_models(tmp_path_factory, BUILDERS | untippable)


@pytest.fixture(params=["llama", "hybrid", "windowed", "latent"])
def folder(request, small):
    return small(request.param)
