"""The ops that an architecture records, and the passes that prepare them for a back end."""

from treadle.graph.buffers import assign_buffers
from treadle.graph.fusion import fuse
from treadle.graph.ops import Alibi, Expert, Projection, Rows, Trace, Value
from treadle.graph.tracing import Graph

__all__ = [
    "Alibi",
    "Expert",
    "Graph",
    "Projection",
    "Rows",
    "Trace",
    "Value",
    "assign_buffers",
    "fuse",
]
