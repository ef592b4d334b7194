"""Runs one test on the CPU and, under `pytest -m gpu`, on each GPU that is there."""

import numpy as np
import pytest
import torch

import treadle
from tests.support.engines import loader_of
from tests.support.features import OPTIONS

DEVICES = [
    "cpu",
    *(
        pytest.param(name, marks=[pytest.mark.gpu, pytest.mark.skipif(not there, reason="absent")])
        for name, there in [
            ("cuda", torch.cuda.is_available()),
            ("mps", torch.backends.mps.is_available()),
        ]
    ),
]
on_every_device = pytest.mark.parametrize("device", DEVICES)
EXACT = {"backend": "torch", "dtype": "f32", "kv_type": "f32", "threads": 1, "warmup": False}


def load(source, device="cpu", **options):
    """In float32 throughout, to compare with other engines. Graphs are captured as they come."""
    return treadle.load(source, device=device, **EXACT | options)


def native(source, **options):
    lone = {"kv_type": "f32", "threads": 1, "prefix_cache": False, "max_active": 1}
    return treadle.load(source, **lone | options)


def reply_options(model):
    """A step that must give logprobs is never overlapped."""
    return OPTIONS | {"logprobs": None} if loader_of(model).traced.options.overlap else OPTIONS


def backend_of(model):
    return model.runner.backend


def assert_same_replies(outs, expected):
    """Equal tokens, and any logprobs differ only by rounding."""
    for out, wanted in zip(outs, expected, strict=True):
        assert out.error is None, out.error
        for ours, theirs in zip(out.samples, wanted.samples, strict=True):
            np.testing.assert_equal(ours.token_ids, theirs.token_ids)
            if ours.logprobs is not None:
                scores = [[each.logprob for each in side.logprobs] for side in (ours, theirs)]
                np.testing.assert_allclose(*scores, atol=2e-4)
