from treadle.checkpoints.held import Snapshot

__all__ = ["Snapshot"]
