from collections import Counter

import numpy as np

from tests.support.references import random_ids
from treadle.architectures.loading import open_checkpoint
from treadle.backends.cpu import CpuBackend
from treadle.checkpoints import locate
from treadle.graph import Graph, Projection, Rows, assign_buffers, fuse
from treadle.graph.passes import narrow_to_logit_rows
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch, Limits, Row


def traced(folder):
    checkpoint = open_checkpoint(locate(folder))
    return checkpoint.trace()


def logits(model_trace):
    limits = Limits(max_active=1, max_batch_tokens=20, page_size=32, pages=1)
    backend = CpuBackend(model_trace, limits, threads=2, kv_types=KvTypes("f16", "f16"), mmap=False)
    assert backend.forward(Batch((Row(0, random_ids(20), 0, ((0,),), 7),)), {}, lambda: False)
    return backend.logits(range(7))


def test_fusion_changes_no_bit(tiny):
    plain = traced(tiny.folder)
    np.testing.assert_array_equal(logits(fuse(plain)), logits(narrow_to_logit_rows(plain)))


def test_a_layer_is_four_products_and_the_last_runs_only_on_logit_rows(tiny):
    fused = fuse(traced(tiny.folder)).ops
    kinds = Counter(type(op).__name__ for op in fused)
    assert kinds == {"Embed": 1, "Angles": 1, "Linear": 9, "Rotate": 4, "Attention": 2, "Select": 2}
    assert [op.inputs[0].rows for op in fused[-4:]] == [Rows.LOGITS] * 4


def test_a_value_that_is_read_again_is_not_fused_away(tiny):
    tensors, g = open_checkpoint(locate(tiny.folder)).tensors, Graph()
    x = g.rms_norm(g.embed(tensors["embedding"]), tensors["final_norm"], 1e-5)
    y = g.linear(x, Projection(tensors["layers.0.query"]))
    z = g.linear(y + x + y, Projection(tensors["layers.1.query"]))
    plain = g.finish(z + z)
    np.testing.assert_array_equal(logits(fuse(plain)), logits(narrow_to_logit_rows(plain)))


def test_buffers_do_not_grow_with_depth(smol, tiny):
    deep, shallow = (set(assign_buffers(fuse(traced(f))).values()) for f in (smol, tiny.folder))
    assert len(deep) <= len(shallow) + 1  # the tiny model has fewer distinct widths
