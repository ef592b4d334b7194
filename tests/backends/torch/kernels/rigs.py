"""A set of kernels with a device and a dtype, and the inputs that tests give it."""

import itertools

import numpy as np
import torch

from tests.support.kernels import random_weights
from treadle.backends.torch.kernels import PADDING, Span, StepLayout, load_kernels
from treadle.backends.torch.kernels.matrices import upload
from treadle.weights import WEIGHT_TYPES, Tensor

# Of the largest expected value: a few roundings of the type, or of float32 sums.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def exact(tensor):
    return tensor.cpu().double().numpy()


def stored(name, rows, columns):
    """A random tensor of a weight type, and its values as the `gguf` package decodes them."""
    data, values = random_weights(name, rows, columns)
    data.flags.writeable = False  # like a mapped file
    return Tensor(name, WEIGHT_TYPES[name], (rows, columns), lambda: data), values.astype(float)


def silu(x):
    return x * sigmoid(x)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


class Rig:
    def __init__(self, name, device, dtype):
        self.device, self.dtype = device, dtype
        self.kernels, self.random = load_kernels(name), np.random.default_rng(0)

    def rows(self, count, width, scale=1.0):
        """Activations that are a range of columns, with NaN on either side."""
        whole = torch.full((count, width + 32), torch.nan, dtype=self.dtype, device=self.device)
        whole[:, 16:-16] = self.floats(count, width) * scale
        return whole[:, 16:-16]

    def floats(self, *shape):
        return torch.from_numpy(self.random.standard_normal(shape, np.float32)).to(self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def matrices(self, name, count, rows, columns):
        """Different matrices of one type, each with its values."""
        tensor, values = stored(name, count * rows, columns)
        parts = (tensor.rows(i * rows, (i + 1) * rows) for i in range(count))
        uploaded = (upload([part], self.device, self.dtype) for part in parts)
        return list(zip(uploaded, np.split(values, count), strict=True))

    def step(self, spans, tables=None, page_size=1, padding=2, decode=False):
        """A span is (start, rows, state slot, kept). Padding has the first one's stale entries."""
        offsets = list(itertools.accumulate((rows for _, rows, *_ in spans), initial=0))
        spans = [
            Span(at, n, start, *rest) for at, (start, n, *rest) in zip(offsets, spans, strict=False)
        ]
        context = max(span.start + span.rows for span in spans)
        tables = tables or [[0] * context] * len(spans)
        slots = [
            table[i // page_size] * page_size + i % page_size
            for span, table in zip(spans, tables, strict=True)
            for i in range(span.start, span.start + span.rows)
        ]
        width, padded = max(map(len, tables)), spans + spans[:1] * padding
        return StepLayout(
            slots=self.ints(slots + [PADDING] * padding),
            row_offsets=self.ints(offsets + offsets[-1:] * padding),
            starts=self.ints([span.start for span in padded]),
            page_table=self.ints(
                [t + [0] * (width - len(t)) for t in tables + tables[:1] * padding]
            ),
            state_slots=self.ints([span.state_slot for span in padded]),
            kept=self.ints([span.kept for span in padded]),
            decode=decode,
            max_context=context,
            spans=() if decode else spans,
        )

    def check(self, actual, expected, dtype=None):
        assert actual.dtype == (dtype or self.dtype)
        assert actual.shape == expected.shape
        bound = TOLERANCES[self.dtype] * np.abs(expected).max()
        np.testing.assert_allclose(exact(actual), expected, rtol=0, atol=bound, equal_nan=False)
