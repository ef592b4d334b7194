"""The shards of a trace on threads of one process, which start much faster than real ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.parallel.backend import for_followers
from treadle.backends.torch.parallel.link import pack, unpack


class ThreadRanks:
    def __init__(self, shards, limits, settings):
        self._barrier, self._terms = threading.Barrier(len(shards), timeout=60), {}
        self._backends = [
            TorchBackend(_shipped(shard), limits, settings, all_reduce=partial(self._sum, rank))
            for rank, shard in enumerate(shards)
        ]
        self.output = self._backends[0].output

    def forward(self, batch, inputs, abandon):
        def run(rank):
            step = for_followers(batch, inputs) if rank else (batch, inputs)
            return self._backends[rank].forward(*step, abandon)

        with ThreadPoolExecutor(len(self._backends)) as pool:
            return all(list(pool.map(run, range(len(self._backends)))))

    def _sum(self, rank, term):
        self._terms[rank] = term
        self._barrier.wait()
        result = sum(self._terms[each] for each in sorted(self._terms))
        self._barrier.wait()
        return result


def _shipped(trace):
    data, tensors = pack(trace)
    return unpack(data, lambda number: tensors[number].read())
