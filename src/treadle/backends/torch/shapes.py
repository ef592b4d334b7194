"""Pads steps to a few sizes, so that a few graphs serve them all."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.torch.settings import Settings
from treadle.scheduling import Limits, Row

_LEAST_CONTEXT = 256


class Shape(NamedTuple):
    tokens: int
    sequences: int
    logit_rows: int
    context: int  # no sequence is longer
    decode: bool  # every sequence has one token, and wants its logits
    is_fixed: bool  # one of the few that recur, and so worth a graph

    @staticmethod
    def largest(limits: Limits) -> "Shape":
        tokens = limits.max_batch_tokens
        # With a window, a sequence may be longer than the pool.
        context = limits.max_sequence_length or limits.pool_tokens
        return Shape(tokens, min(limits.max_active, tokens), tokens, context, False, False)


def padded(count: int, step: int, most: int) -> int:
    """Up to the step, the next power of two; beyond, the next multiple of it."""
    return min(1 << (count - 1).bit_length(), -(-count // step) * step, most)


class Shapes:
    def __init__(self, limits: Limits, settings: Settings) -> None:
        self._most, self._settings = Shape.largest(limits), settings

    def of(self, rows: Sequence[Row], *, has_images: bool = False) -> Shape:
        tokens, context = sum(len(r.tokens) for r in rows), max(r.context_length for r in rows)
        wanted = sum(row.logit_count for row in rows)
        if tokens == wanted == len(rows) and not has_images:
            return self._decode(tokens, context)
        shape = self._prefill(tokens, len(rows), max(wanted, 1), context)
        is_usual = not has_images and wanted <= shape.logit_rows
        return shape if is_usual else shape._replace(logit_rows=max(wanted, 1), is_fixed=False)

    def to_warm(self) -> list[Shape]:
        """Largest first, so that the later graphs fit in the memory of the earlier."""
        s, most = self._settings, self._most
        prefills = range(most.tokens, 0, -1) if s.prefill_graphs else (most.tokens,)
        decodes = range(most.sequences, 0, -1) if s.decode_graphs else (most.sequences, 1)
        shapes = [self._prefill(count, 1, 1, 1) for count in prefills]
        return list(dict.fromkeys(shapes + [self._decode(count, 1) for count in decodes]))

    def _decode(self, count: int, context: int) -> Shape:
        s, most = self._settings, self._most
        count = padded(count, s.decode_padding, most.sequences)
        if s.decode_graphs and s.kernels == "plain":  # which read as much as the shape says
            context = padded(max(context, _LEAST_CONTEXT), most.context, most.context)
        elif s.decode_graphs:
            context = most.context
        return Shape(count, count, count, context, True, s.decode_graphs)

    def _prefill(self, tokens: int, sequences: int, logit_rows: int, context: int) -> Shape:
        s, most = self._settings, self._most
        tokens = padded(tokens, s.prefill_padding, most.tokens)
        if s.prefill_graphs:
            sequences = logit_rows = min(tokens, most.sequences)
            context = most.context
        return Shape(tokens, sequences, logit_rows, context, False, s.prefill_graphs)
