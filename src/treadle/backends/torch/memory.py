"""The memory that a trace needs on a device."""

import math

from treadle.backends import Footprint
from treadle.backends.torch import sampling
from treadle.backends.torch.devices import DTYPES
from treadle.backends.torch.kernels import matrix_bytes, state_shape, token_bytes
from treadle.backends.torch.settings import Settings
from treadle.graph import Trace, assign_buffers, ops

_KERNEL_SCRATCH = 256 << 20


def footprint(trace: Trace, settings: Settings) -> Footprint:
    dtype = DTYPES[settings.dtype]
    values = set(assign_buffers(trace).values())
    routed = [
        op.inputs[1].width * (op.inputs[0].width + op.experts[0].gate.shape[0])
        for op in trace.ops
        if isinstance(op, ops.Mixture)
    ]
    widths = sum(value.width for value in values - {trace.result}) + max(routed, default=0)
    cached = [op for op in trace.ops if isinstance(op, ops.Attention) and op.causal]
    recurrent = [op for op in trace.ops if isinstance(op, ops.Convolve | ops.DeltaRule)]
    return Footprint(
        weights=sum(matrix_bytes(matrix, dtype) for matrix in set(trace.matrices())),
        # Twice the activations, since graphs have a pool of their own.
        per_batch_token=2 * dtype.itemsize * widths + 4 * trace.result.width,
        per_cached_token=sum(token_bytes(op, settings.kv_types) for op in cached),
        per_state=4 * sum(math.prod(state_shape(op)) for op in recurrent),
    )


def scratch_bytes(trace: Trace, settings: Settings, max_active: int) -> int:
    """What does not grow with a step's tokens: for the kernels, the sampler and graphs' logits."""
    sampler = min(max_active, sampling.ROWS_AT_ONCE) * sampling.SCRATCH_BYTES
    graphs = 8 * max_active if settings.decode_graphs or settings.prefill_graphs else 0
    return _KERNEL_SCRATCH + (sampler + graphs) * trace.result.width
