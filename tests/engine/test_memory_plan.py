"""What a model is planned to take, before it loads."""

import pytest

import treadle
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.tiny import tiny_llama

MIB = 2**20
SMALL = {"threads": 1, "max_batch_tokens": 32}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    tiny_llama(folder, max_position_embeddings=400_000)
    return folder


@pytest.mark.parametrize(
    ("options", "pool_mib"), [({}, 12.5), ({"kv_cache_mib": 3}, 3), ({"kv_cache_share": 0.5}, 50)]
)
def test_the_pool_gets_its_share_of_the_budget(long, options, pool_mib):
    plan = treadle.plan_memory(long, 165 * MIB, **SMALL, **options)  # the model takes about 65
    with treadle.load(long, **plan.options) as model:
        stats = model.stats()
    assert stats.pool_mib == pytest.approx(pool_mib, rel=0.02)
    assert 64 < plan.size / MIB - stats.pool_mib - stats.weights_mib < 65


def test_a_plan_does_not_depend_on_what_else_is_loaded(long):
    alone = treadle.plan_memory(long, 165 * MIB, **SMALL)
    with treadle.load(long, threads=1):
        assert treadle.plan_memory(long, 165 * MIB, **SMALL) == alone


def test_three_models_of_a_seventh_of_the_budget_fit_together(long):
    own = treadle.plan_memory(long, 2**30, kv_cache_pages=1, **SMALL).size
    assert 3 * treadle.plan_memory(long, 7 * own, **SMALL).size <= 7 * own


@pytest.mark.parametrize(("pools_left", "context"), [(4, 8192), (1, 4096)])
def test_a_short_context_gets_up_to_half_of_what_is_left(long, pools_left, context):
    def size(pages):
        return treadle.plan_memory(long, 2**30, kv_cache_pages=pages, page_size=16, **SMALL).size

    budget = size(1) + pools_left * (size(513) - size(1))  # 512 pages hold 8,192 tokens
    with treadle.load(long, **treadle.plan_memory(long, budget, **SMALL).options) as model:
        assert context <= model.config.context <= context + 64


def test_a_pool_holds_at_most_eight_contexts(tiny):
    pages = treadle.plan_memory(tiny.folder, 2**40, page_size=16, **SMALL).options["kv_cache_pages"]
    assert 8 * 512 <= pages * 16 < 9 * 512


def test_a_budget_without_room_for_a_useful_context_is_refused(long):
    least = treadle.plan_memory(long, 2**30, kv_cache_pages=1, **SMALL).size
    with pytest.raises(treadle.ResourceError, match=r"it needs \d+ MiB"):
        treadle.plan_memory(long, least + 2**16, **SMALL)


def test_a_tower_and_a_draft_model_count(tiny, tmp_path):
    def size(source, **options):
        return treadle.plan_memory(source, 2**30, kv_cache_mib=4, **SMALL, **options).size

    tiny_qwen3_5(tmp_path / "sees", vision=True)
    tiny_qwen3_5(tmp_path / "reads")
    assert size(tmp_path / "sees") > size(tmp_path / "reads")
    assert size(tiny.folder, speculate=tiny.folder) > 1.9 * size(tiny.folder)
