"""State slots and draft rows, through a whole hybrid model."""

import numpy as np
import pytest

from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import random_ids, reference_logits, relative_error
from treadle.architectures.loading import open_checkpoint
from treadle.backends.cpu import CpuBackend
from treadle.checkpoints import locate
from treadle.graph import fuse
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch, Limits, Row

IDS, OTHER_IDS = random_ids(40), random_ids(40, seed=1)
LIMITS = Limits(max_active=3, max_batch_tokens=128, page_size=48, pages=3, state_slots=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    reference, checkpoint = tiny_qwen3_5(folder), open_checkpoint(locate(folder))
    return reference, fuse(checkpoint.trace())


@pytest.fixture
def backend(model):
    return open_backend(model)


@pytest.fixture(scope="module")
def expected(model):
    (logits,) = step(open_backend(model), row(IDS))
    assert relative_error(logits, reference_logits(model[0], IDS)) < 1e-4
    return logits


def open_backend(model):
    return CpuBackend(model[1], LIMITS, threads=2, kv_types=KvTypes("f32", "f32"), mmap=False)


def row(tokens, start=0, slot=0, drafts=0, page=None):
    pages = (slot if page is None else page,)
    return Row(slot, tokens, start, (pages,), len(tokens), state_slot=slot, drafts=drafts)


def step(backend, *rows):
    """Each row's logits."""
    assert backend.forward(Batch(rows), {}, lambda: False)
    ends = np.cumsum([each.logit_count for each in rows])
    return np.split(backend.logits(range(ends[-1])).copy(), ends[:-1])


@pytest.mark.parametrize("first", [1, 2, 3, 20])  # some fill the convolution's state, some do not
def test_a_reused_slot_starts_clean(backend, expected, first):
    step(backend, row(OTHER_IDS, slot=1))
    backend.caches.write_state(2, np.full_like(backend.caches.read_state(1), 0xFF))  # NaN
    for slot in (1, 2):
        logits = step(backend, row(IDS[:first], 0, slot))
        logits += step(backend, row(IDS[first:], first, slot))
        np.testing.assert_array_equal(np.vstack(logits), expected)


def test_prefill_and_decode_share_a_step(backend, expected):
    step(backend, row(IDS[:30], slot=2), row(IDS[:2], slot=0))
    logits = step(backend, row(IDS[2:], 2, 0), row(IDS[:17], 0, 1), row(IDS[30:31], 30, 2))
    np.testing.assert_array_equal(np.vstack(logits), expected[np.r_[2:40, :17, 30]])


def test_a_copied_state_resumes_the_sequence(backend, expected):
    step(backend, row(IDS[:25]))
    backend.caches.copy_state(0, 1)
    backend.caches.write_state(2, backend.caches.read_state(0))
    step(backend, row(OTHER_IDS[25:], 25))
    for slot in (1, 2):
        (logits,) = step(backend, row(IDS[25:], 25, slot, page=0))
        np.testing.assert_array_equal(logits, expected[25:])


@pytest.mark.parametrize(
    ("start", "kept", "drafts"),
    [(20, 1, 1), (20, 1, 7), (20, 2, 3), (20, 6, 2), (20, 0, 4), (1, 1, 5), (0, 1, 4), (0, 9, 1)],
)
def test_drafts_give_their_logits_and_leave_no_trace(backend, expected, start, kept, drafts):
    end = start + kept
    step(backend, row(IDS[:end], slot=2), *(row(IDS[:start], slot=n) for n in (0, 1) if start))
    right = row(IDS[start : end + drafts], start, 0, drafts)
    wrong = row(IDS[start:end] + OTHER_IDS[:drafts], start, 1, drafts)
    np.testing.assert_array_equal(step(backend, right, wrong)[0], expected[start : end + drafts])
    for slot in (0, 1):
        np.testing.assert_array_equal(backend.caches.read_state(slot), backend.caches.read_state(2))
        np.testing.assert_array_equal(step(backend, row(IDS[end:], end, slot))[0], expected[end:])
