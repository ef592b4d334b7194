import shutil
import threading

import numpy as np
import pytest
from safetensors.torch import load_file

import treadle
from tests.support.engines import wait_until_pausing
from tests.support.families import edit_tensors
from tests.support.features import BUILDERS, OPTIONS, cold, essence, ids

PROMPT = ids(70)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("options", [{}, {"quantize": "q8_0"}, {"mmap": True}], ids=str)
@pytest.mark.parametrize("kind", BUILDERS)
def test_an_update_equals_a_fresh_load_and_nothing_cached_is_used(small, tmp_path, kind, options):
    model = treadle.load(small(kind), cache_dir=tmp_path, **options)
    longer = PROMPT + model.generate(PROMPT, **OPTIONS).token_ids
    before = model.fingerprint
    model.update_weights(weights_of(small(kind, seed=1)))
    out = model.generate(longer, **OPTIONS)
    assert out.cached_tokens == 0
    assert essence(out) == essence(cold(small(kind, seed=1), **options).generate(longer, **OPTIONS))
    assert model.fingerprint != before


def test_running_requests_are_recomputed_with_the_new_weights(small):
    model, reached = treadle.load(small("hybrid")), threading.Event()

    def linger(token_ids, logits):
        """Holds the fourth token's step until the pause has been asked for."""
        if len(token_ids) == len(PROMPT) + 3:
            reached.set()
            wait_until_pausing(model)

    manager, greedy = model.manager(), OPTIONS | {"temperature": 0}
    request = manager.add_request(PROMPT, logits_processor=linger, **greedy)
    assert reached.wait(60)
    with manager.pause():
        model.update_weights(weights_of(small("hybrid", seed=1)).items())
    old = cold(small("hybrid")).generate(PROMPT, **greedy).token_ids[:4]
    new = cold(small("hybrid", seed=1)).generate(PROMPT + old, **greedy).token_ids[:20]
    assert manager.get_result(request).token_ids == old + new


def test_some_weights_can_be_updated_from_arrays_that_change_later(tiny, tmp_path):
    edited = shutil.copytree(tiny.folder, tmp_path / "model")
    names = ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"]
    edit_tensors(edited, lambda tensors: tensors | {name: tensors[name] * 2 for name in names})
    model = treadle.load(tiny.folder)
    for name in names:
        array = weights_of(edited)[name].numpy().copy()
        model.update_weights({name: array})
        array[:] = 0
    np.testing.assert_array_equal(model.logits(PROMPT), treadle.load(edited).logits(PROMPT))


def test_a_bad_update_changes_nothing(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    model = treadle.load(folder)
    before = model.logits(PROMPT)
    for weights, message in [
        ({"model.norm.weight": np.ones(3, np.float32)}, r"shape \[3\]"),
        ({"nonsense": np.ones(3, np.float32)}, "nonsense"),
        ({"model.norm.weight": np.ones(64, int)}, "floats"),
        ([1], "pairs"),
    ]:
        with pytest.raises(treadle.TreadleError, match=message):
            model.update_weights(weights)
    edit_tensors(folder, lambda tensors: tensors)
    with pytest.raises(treadle.ModelError, match="changed since loading"):
        model.update_weights({"model.norm.weight": np.ones(64, np.float32)})
    np.testing.assert_array_equal(model.logits(PROMPT), before)
    model.update_weights(tiny.reference.state_dict())
    np.testing.assert_array_equal(model.logits(PROMPT), before)
