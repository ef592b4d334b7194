"""Drafts from a model's own prediction layer, through the whole engine."""

import weakref
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import treadle
from tests.support.families import TEXT_IDS
from tests.support.pictures import noise, reference_patches
from tests.support.prediction import predicting_model
from tests.support.qwen3_5 import IMAGE_PAD, VISION_END, VISION_START
from tests.support.references import relative_error
from tests.support.tape import use_tapes
from treadle.engine.loading import reservations
from treadle.engine.loading.budget import MIB
from treadle.engine.speculation import prediction, speculator
from treadle.graph import Rows

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 1}
FIRST, CYCLE = 20, 96  # the ids that the counting model counts through


def count(whole, own):
    """Makes each token predict the next id. The layer sees that from the hidden state alone."""
    decoder, norms = whole.get_decoder(), [own.enorm, own.hnorm, own.norm]
    shift = torch.eye(CYCLE).roll(1, 0)
    decoder.embed_tokens.weight[FIRST : FIRST + CYCLE] = 10 * torch.eye(CYCLE)
    whole.lm_head.weight.mul_(0.1)[FIRST : FIRST + CYCLE] = shift
    own.eh_proj.weight.copy_(torch.cat([0 * shift, shift], 1))
    for name, weight in decoder.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight")) or "down_proj" in name:
            weight *= 0.03
    for norm in (decoder.norm, *norms):
        norm.weight.fill_(0 if "Qwen" in type(norm).__name__ else 1)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    def build(variant):
        sizes = {"hidden_size": CYCLE, "tie_word_embeddings": False}
        return predicting_model(tmp_path_factory.mktemp(variant), variant, adjust=count, **sizes)

    return cache(lambda variant: build(variant).folder)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return predicting_model(tmp_path_factory.mktemp("glm"), "glm4_moe")


def essence(out):
    return out.token_ids, out.logprobs


@pytest.mark.parametrize("variant", ["qwen3_5", "deepseek_v3"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_layer_that_is_right_saves_steps(counting, variant, backend):
    """No token repeats, so nothing else could have guessed them."""
    outs, steps = [], []
    for speculate in ("ngram", "auto"):
        options = {"speculate": speculate, "backend": backend, "threads": 1}
        with treadle.load(counting(variant), **options) as model:
            outs.append(model.generate([FIRST, FIRST + 1], max_new_tokens=60, **GREEDY))
            steps.append(model.stats().steps)
    assert outs[0].token_ids == outs[1].token_ids == [*range(FIRST + 2, FIRST + 62)]
    assert backend == "torch" or essence(outs[0]) == essence(outs[1])
    assert steps[0] == 60
    assert steps[1] <= 30


def test_the_models_steps_may_be_replayed_from_graphs(counting, monkeypatch):
    tapes = use_tapes(monkeypatch)
    with treadle.load(counting("qwen3_5"), backend="torch", warmup=True, max_active=2) as model:
        outs = model.generate_batch([[FIRST], [FIRST + 40]], max_new_tokens=12, **GREEDY)
        assert model.stats().accepted_tokens == model.stats().drafted_tokens > 8
    assert [out.token_ids[-1] for out in outs] == [FIRST + 12, FIRST + 52]
    assert any(tape.replays for tape in tapes)


def test_replies_are_unchanged_at_a_temperature_and_under_a_grammar(counting):
    def run(speculate):
        with treadle.load(counting("qwen3_5"), speculate=speculate, threads=1) as model:
            options = {"max_new_tokens": 30, "temperature": 1.3, "seed": 1, "logprobs": 1}
            outs = model.generate_batch([[FIRST], [FIRST + 9]], **options)
            outs.append(
                model.generate(
                    [FIRST + 25],
                    response_format={"type": "regex", "pattern": "[A-Za-z]{30}"},
                    **options,
                )
            )
            return [*map(essence, outs)], model.stats()

    drafted, stats = run("auto")
    assert drafted == run(None)[0]
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.fixture
def guesses(monkeypatch):
    """Has the layer asked for three tokens every step. Lists what it saw, and its logits."""
    seen, draw = [], prediction.draw_guesses

    def noted(backend, draws):
        for each, logits in zip(draws, backend.logits(range(len(draws))).copy(), strict=True):
            seen.append((list(each.history), depths.pop(0), logits))
        return draw(backend, draws)

    def drafts(self, **_):
        [layer] = self.observers
        growing = every = [reply.draft for reply in self._begin_drafts()]
        for depth in range(3):
            depths[:] = [depth] * len(growing)
            pairs = [pair for pair in zip(growing, layer.propose(growing), strict=True) if pair[1]]
            for draft, guess in pairs:
                draft.tokens.append(guess.token)
            growing = [draft for draft, _ in pairs]
        return {draft.request.id: draft.tokens for draft in every if draft.tokens}

    depths = []
    monkeypatch.setattr(prediction, "draw_guesses", noted)
    monkeypatch.setattr(speculator.Speculator, "drafts", drafts)
    return seen


def check_guesses(model, seen, **inputs):
    """Compares the last guess at each depth, which rests on all that went before."""
    last = {depth: (ids, logits) for ids, depth, logits in seen}
    assert len(last) == 3
    for depth, (ids, logits) in last.items():
        more = {name: make(ids) for name, make in inputs.items()}
        assert relative_error(logits, model.logits(ids, depth, **more)[-1]) < 1e-4, depth
    seen.clear()


EXACT = {"kv_type": "f32", "threads": 1, "page_size": 8}
# Two tokens at random: some guesses stand, and some do not.
FREE = {"logit_bias": dict.fromkeys(TEXT_IDS[:2], 12.0), "seed": 1, "temperature": 1.0}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_guesses_after_a_chunked_prompt_and_a_cache_hit(glm, guesses, backend):
    with treadle.load(glm.folder, max_batch_tokens=7, backend=backend, **EXACT) as model:
        out = model.generate(TEXT_IDS[:30], max_new_tokens=20, **FREE)
        assert 0 < model.stats().accepted_tokens < model.stats().drafted_tokens
        check_guesses(glm, guesses)
        longer = model.generate([*TEXT_IDS[:30], *out.token_ids, 9], max_new_tokens=5, **FREE)
        assert longer.cached_tokens >= 48
        check_guesses(glm, guesses)


@pytest.mark.parametrize("swap_mib", [0, 8])
def test_guesses_after_preemption(glm, guesses, swap_mib):
    tight = {"kv_cache_pages": 8, "admission_margin": 0, "prefix_cache": False}
    with treadle.load(glm.folder, swap_mib=swap_mib, **tight, **EXACT) as model:
        model.generate_batch([TEXT_IDS[:21], TEXT_IDS[30:47]], max_new_tokens=30, **FREE)
        assert model.stats().preemptions > 0
        assert (model.stats().swaps > 0) == (swap_mib > 0)
    assert guesses[-1][0][:17] == TEXT_IDS[30:47]  # the younger one waited
    check_guesses(glm, guesses)


def test_guesses_in_a_session_from_a_file(glm, guesses, tmp_path):
    with treadle.load(glm.folder, **EXACT) as model:
        session = model.session()
        session.generate(TEXT_IDS[:20], max_new_tokens=9, **FREE)
        session.save(tmp_path / "session")
    guesses.clear()
    with treadle.load(glm.folder, **EXACT) as model:
        session = model.load_session(tmp_path / "session")
        # Nothing followed the last token, so the layer's cache has that token in its place.
        out = session.generate(session.token_ids[-1:], max_new_tokens=6, **GREEDY)
    assert out.cached_tokens >= 28
    check_guesses(glm, guesses)


@pytest.mark.parametrize(("writer", "reader"), [(None, "auto"), ("auto", None)])
@pytest.mark.parametrize(
    ("variant", "backend"),
    [("qwen3_5", "native"), ("deepseek_v3", "native"), ("qwen3_5", "torch")],
)
def test_what_was_stored_is_used_with_or_without_the_layer(
    counting, variant, backend, writer, reader, tmp_path
):
    prompt = [*range(FIRST, FIRST + 41)]

    def load(speculate, **options):
        options |= {"speculate": speculate, "backend": backend, "threads": 1}
        model = treadle.load(counting(variant), **options)
        assert (model.runner.backend.predictor is not None) == (speculate == "auto")
        return model

    def check(out):
        assert out.token_ids == expected.token_ids
        logprobs = ([each.logprob for each in one.logprobs] for one in (out, expected))
        np.testing.assert_allclose(*logprobs, rtol=0, atol=1e-5 * (backend == "torch"))

    go_on = {"max_new_tokens": 20, **GREEDY}
    with load(writer, cache_dir=tmp_path) as model:
        session = model.session()
        session.feed(prompt)
        session.save(tmp_path / "session")
        expected = session.generate([FIRST + 41], **go_on)
    with load(reader) as model:
        model.runner.before_forward = (batches := []).append
        session = model.load_session(tmp_path / "session")
        assert [len(row.tokens) for batch in batches for row in batch.rows] == [1]
        check(session.generate([FIRST + 41], **go_on))
        assert (model.stats().accepted_tokens > 0) == (reader == "auto")
    with load(reader, cache_dir=tmp_path) as model:
        check(out := model.generate([*prompt, FIRST + 41], **go_on))
        assert out.cached_tokens >= 32


def test_guesses_after_an_image(guesses, tmp_path):
    qwen, image = predicting_model(tmp_path, "qwen3_5_moe", vision=True), noise(64, 96)
    with treadle.load(tmp_path, max_batch_tokens=5, **EXACT) as model:
        prompt = [20, VISION_START, IMAGE_PAD, VISION_END, 21]
        model.generate(prompt, images=[image], max_new_tokens=12, **FREE)
    patches = reference_patches(tmp_path, [image])
    inputs = {name: lambda _, value=value: value for name, value in patches.items()}
    inputs["mm_token_type_ids"] = lambda ids: (torch.tensor([ids]) == IMAGE_PAD).int()
    check_guesses(qwen, guesses, **inputs)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_layer_takes_new_weights_and_outlasts_broken_ones(counting, backend):
    folder = counting("qwen3_5")
    right = load_file(folder / "model.safetensors")["mtp.fc.weight"]
    with treadle.load(folder, backend=backend, threads=1) as model:
        accepted = []
        for weight in (right * np.nan, right, right[:5]):
            model.update_weights({"mtp.fc.weight": weight})
            before = model.stats().accepted_tokens
            out = model.generate([FIRST], max_new_tokens=20, **GREEDY)
            assert out.token_ids == [*range(FIRST + 1, FIRST + 21)]
            accepted.append(model.stats().accepted_tokens > before)
    assert accepted == [False, True, True]


def test_a_prompt_goes_through_the_layer_only_as_far_as_its_keys_and_values(glm):
    with treadle.load(glm.folder) as model:
        ops = model.runner.backend.predictor.trace.ops
    wide = [op for op in ops if op.outputs[0].rows is Rows.TOKENS]
    names = {matrix.name.split(".")[-2] for op in wide for matrix in op.matrices()}
    assert names == {"embed_tokens", "eh_proj", "k_proj", "v_proj"}
    assert [op.cache.window for op in wide if hasattr(op, "cache")] == [1]


def test_the_layers_cache_is_within_the_pool(glm):
    stats = []
    for speculate in (None, "auto"):
        with treadle.load(glm.folder, speculate=speculate, kv_cache_mib=3) as model:
            stats.append(model.stats())
    assert stats[1].pool_mib <= 3
    assert stats[1].pool_pages == stats[0].pool_pages * 2 // 3  # three layers for two


@pytest.mark.parametrize(
    ("options", "has_layer"),
    [
        ({"later_models": 1}, True),  # the pool grows from a quarter of the memory to three eighths
        ({}, False),  # from a half to three quarters, which with the weights is too much
        ({"kv_cache_mib": 3}, False),
        ({"kv_cache_mib": 3, "context": 512}, True),
    ],
)
def test_the_layer_costs_no_context(tmp_path, monkeypatch, options, has_layer):
    """Memory limits the context here, and the layer's cache is half of the model's."""
    folder = predicting_model(tmp_path, "glm4_moe", max_position_embeddings=2**24).folder
    monkeypatch.setattr(reservations, "_reservations", weakref.WeakSet())
    monkeypatch.setattr(treadle.system.machine, "available_memory", lambda: 100 * MIB)
    with treadle.load(folder, speculate=None, **options) as model:
        context = model.config.context
    assert context < 2**24
    with treadle.load(folder, **options) as model:
        assert model.config.context == context
        assert (model.runner.backend.predictor is not None) == has_layer


def test_the_layer_costs_no_overlap(glm, tmp_path):
    def has_layer(**options):
        with treadle.load(glm.folder, backend="torch", **options) as model:
            return model.runner.backend.predictor is not None

    assert not has_layer(overlap=True)  # which is a GPU's default
    assert has_layer(overlap=False)
    assert has_layer(overlap=True, cache_dir=tmp_path)  # whose steps do not overlap anyway


@pytest.mark.parametrize("options", [{}, {"mmap": False}])
def test_a_model_that_fits_only_without_its_layer_does_without(glm, monkeypatch, options):
    plain = {"context": 512, "speculate": None, "mmap": False}
    monkeypatch.setattr(reservations, "_reservations", weakref.WeakSet())
    for size in (MIB * 1.1**power for power in range(100)):
        monkeypatch.setattr(treadle.system.machine, "available_memory", lambda s=size: int(s))
        try:
            treadle.load(glm.folder, **plain).close()
            break
        except treadle.ResourceError:
            continue
    with treadle.load(glm.folder, context=512, **options) as model:
        assert model.runner.backend.predictor is None
        assert not model.stats().mmap
