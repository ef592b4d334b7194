"""The ops that an architecture records, and the passes that prepare them for a back end."""

from treadle.graph.ops import (
    EMBEDDINGS,
    LOGITS,
    POSITION_OFFSETS,
    Alibi,
    Expert,
    KvCache,
    Projection,
    Rows,
    Trace,
    Value,
)
from treadle.graph.passes import assign_buffers, fuse
from treadle.graph.tracing import Graph

__all__ = [
    "EMBEDDINGS",
    "LOGITS",
    "POSITION_OFFSETS",
    "Alibi",
    "Expert",
    "Graph",
    "KvCache",
    "Projection",
    "Rows",
    "Trace",
    "Value",
    "assign_buffers",
    "fuse",
]
