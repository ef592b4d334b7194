"""Sizes prefill chunks by the time that they take, so that a long prompt does not stall streams."""

from treadle.scheduling import Batch


class Pacer:
    def __init__(self, seconds: float) -> None:
        self._allowed = seconds
        self._decode_seconds = 0.0
        self.prefill_tokens = 0  # the scheduler raises this to its minimum

    def record(self, batch: Batch, seconds: float) -> None:
        if batch.kind == "decode":
            self._decode_seconds = seconds
        elif batch.prompt_tokens:
            # Some of a mixed step would have been spent anyway, but never count on most of it.
            added = seconds - (
                min(self._decode_seconds, seconds / 2) if batch.kind == "mixed" else 0
            )
            self.prefill_tokens = int(batch.prompt_tokens * self._allowed / max(added, 1e-6))
