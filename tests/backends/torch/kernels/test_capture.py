"""Plain decode needs no data on the host: it runs on tensors that have none.

`test_compiling` shows the same of the fused kernels, in prefill too.
"""

import pytest
import torch

from tests.backends.torch.kernels.rigs import Rig
from treadle.backends.torch.kernels import ExpertWeights, KvPages, LinearWeights
from treadle.config import DeltaHeads, Routing
from treadle.graph import ops
from treadle.options.loading import KvTypes


@pytest.mark.extended
@pytest.mark.parametrize("rows", [1, 5])
def test_plain_decode_reads_nothing_back(rows):
    rig = Rig("plain", torch.device("meta"), torch.bfloat16)
    k, x = rig.kernels, rig.rows(rows, 32)
    step = rig.step([(3, 1)] * rows, padding=0, decode=True)
    op = ops.Attention((), (), ops.KvCache(2, 16, window=2), 0.25)
    cache = KvPages.new(op.cache, KvTypes("q8_0", "f16"), 4, 1, rig.device)
    x = k.attend(k.append(x, x, x, cache, step), cache, step, op, None)
    [(matrix, _)] = rig.matrices("Q4_0", 1, 4 * 32, 32)
    routes = k.route(x[:, :4], Routing(top_k=2, groups=2), None)
    x = k.mixture(x, routes, ExpertWeights(*[LinearWeights(matrix)] * 3, 4), step)
    x = k.convolve(x, rig.floats(32, 4), rig.floats(2, 3, 32), step)
    heads, rates = DeltaHeads(key_heads=1, value_heads=2, key_dim=8, value_dim=8), rig.floats(2)
    x = k.delta_rule(x, x[:, :2], x[:, :2], heads, rates, rates, rig.floats(2, 2, 8, 8), step)
    assert x.shape == (rows, 16)
