"""The ops that an architecture records, and the passes that prepare them for a back end."""

from treadle.graph.ops import (
    EMBEDDINGS,
    LOGITS,
    LOOKAHEAD,
    POSITION_OFFSETS,
    Alibi,
    ClampedSwiglu,
    Expert,
    KvCache,
    Projection,
    Rows,
    ScanHeads,
    Trace,
    Value,
)
from treadle.graph.passes import assign_buffers, fuse
from treadle.graph.tracing import Graph

__all__ = [
    "EMBEDDINGS",
    "LOGITS",
    "LOOKAHEAD",
    "POSITION_OFFSETS",
    "Alibi",
    "ClampedSwiglu",
    "Expert",
    "Graph",
    "KvCache",
    "Projection",
    "Rows",
    "ScanHeads",
    "Trace",
    "Value",
    "assign_buffers",
    "fuse",
]
