"""More than one machine, on Ray. Ray is imported only when a cluster is asked for."""

from treadle.cluster.batch import BatchJob
from treadle.cluster.serving import serve
from treadle.cluster.workers import anchored, connect

__all__ = ["BatchJob", "anchored", "connect", "serve"]
