import numpy as np
import pytest

import treadle
from treadle.backends.cpu import repacking
from treadle.system.topology import CpuSet
from treadle.weights import Tensor


def test_each_node_packs_the_rows_that_its_threads_will_multiply():
    q, k, v, up = (
        Tensor.of(np.zeros((rows, 1), np.float32), name)
        for name, rows in {"q": 128, "k": 64, "v": 50, "up": 256}.items()
    )
    parts = repacking.rows_by_node([(q, k, v), (up,)], node_threads=[5, 3])
    assert [(tensor.name, rows.start, rows.stop) for tensor, rows in parts] == [
        *[("q", 0, 128), ("k", 0, 32), ("up", 0, 160)],  # five of each product's eight strips
        *[("k", 32, 64), ("v", 0, 50), ("up", 160, 256)],
    ]


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_weights_that_are_cut_among_nodes_give_the_same_bits(tiny, monkeypatch, quantize):
    with treadle.load(tiny.folder, quantize, threads=1, mmap=True) as model:
        expected = model.logits([5, 6, 7])
    nodes = [CpuSet(node, ()) for node in (0, 0, 1, 2, 2)]
    monkeypatch.setattr(repacking.topology, "place_threads", lambda threads, cores: nodes)
    with treadle.load(tiny.folder, quantize, threads=1, mmap=False) as model:
        assert np.array_equal(model.logits([5, 6, 7]), expected)
