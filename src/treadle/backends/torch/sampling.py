"""Holds a step's logits, and draws from them: on the device, or on the host by the native code.

The device follows the native sampler's rules, and reads nothing back. Both take their chance from
one hash, so equal logits give equal tokens unless `top_p` is set. Then only the distribution is
equal: the native sampler draws again and again, and the device sorts.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch.nn.functional import pad

from treadle.backends import Draw, Sampling, TokenLogprob
from treadle.backends.cpu import CpuBackend
from treadle.backends.torch.devices import download, upload, upload_to
from treadle.graph import Graph
from treadle.options.loading import KvTypes
from treadle.scheduling import Limits

NO_TOKEN = -1
ROWS_AT_ONCE = 64  # bounds the scratch memory
SCRATCH_BYTES = 48  # for each logit of those rows, at most: a sort has 64-bit indices, twice
_BLOCK = 256
_WORD = 2**64 - 1


class DeviceSampler:
    """Draws on the device, from the logits that it was last given."""

    def __init__(self) -> None:
        self.take(torch.empty(0, 0))

    def take(self, logits: torch.Tensor) -> None:
        self._logits = logits

    def sample(self, draws: Sequence[Draw]) -> torch.Tensor:
        return sample(self._logits, draws)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        return logprobs(self._logits, rows, tokens, top)

    def logits(self, rows: range) -> NDArray[np.float32]:
        return self._logits[rows.start : rows.stop].to("cpu", copy=True).numpy()

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        upload_to(self._logits[row], values)


class HostSampler:
    """Draws on the host, through a native back end whose whole model is its logits."""

    def __init__(self, vocab_size: int, max_rows: int, threads: int) -> None:
        graph = Graph()
        trace = graph.finish(graph.input(vocab_size))
        limits, unused = Limits(pages=1, max_batch_tokens=max_rows), KvTypes("f16", "f16")
        self._native = CpuBackend(trace, limits, threads=threads, kv_types=unused, mmap=False)
        self.take(torch.empty(0, vocab_size))

    def take(self, logits: torch.Tensor) -> None:
        self._device = logits.device
        self._waiting: torch.Tensor | None = logits

    def sample(self, draws: Sequence[Draw]) -> torch.Tensor:
        tokens = [NO_TOKEN if t is None else t for t in self._current().sample(draws)]
        return upload(np.array(tokens, np.int64), self._device)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        return self._current().logprobs(rows, tokens, top)

    def logits(self, rows: range) -> NDArray[np.float32]:
        return self._current().logits(rows)

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        self._current().set_logits(row, values)

    def _current(self) -> CpuBackend:
        if self._waiting is not None:
            torch.from_numpy(self._native.logits(range(len(self._waiting)))).copy_(self._waiting)
            self._waiting = None
        return self._native


def uniform(*words: int) -> float:
    """A number in [0, 1), from one SplitMix64 round for each word."""
    state = 0
    for word in words:
        state = ((state ^ word) + 0x9E3779B97F4A7C15) & _WORD
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
        state ^= state >> 31
    return (state >> 11) * 2.0**-53


def sample(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """[draws] of int64: a token for each, or `NO_TOKEN` where the logits allow none."""
    groups = defaultdict(list)  # draws that take the same path go together
    for index, draw in enumerate(draws):
        s = draw.sampling
        path = s.temperature and (0 < s.top_k < logits.shape[1], s.top_p < 1)
        groups[path].append(index)
    tokens = logits.new_empty(len(draws), dtype=torch.int64)
    for group in groups.values():
        for first in range(0, len(group), ROWS_AT_ONCE):
            places = group[first : first + ROWS_AT_ONCE]
            drawn = _sample_alike(logits, [draws[i] for i in places])
            if len(places) == len(draws):
                return drawn
            tokens[_beside(logits, places)] = drawn
    return tokens


def logprobs(
    logits: torch.Tensor, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
) -> list[TokenLogprob]:
    """For each row, the logprob of a token and of that many of the most likely ones."""
    results = []
    for first in range(0, len(rows), ROWS_AT_ONCE):
        part = slice(first, first + ROWS_AT_ONCE)
        own = logits[_beside(logits, rows[part])]
        ids = _beside(logits, tokens[part])[:, None]
        if most := min(max(top[part]), own.shape[1]):
            ids = torch.cat([ids, _best(own, most)], 1)
        scores = own.log_softmax(1).gather(1, ids)
        for named, values, count in zip(
            download(ids).tolist(), download(scores).tolist(), top[part], strict=True
        ):
            (token, score), *rivals = zip(named, values, strict=True)
            results.append(TokenLogprob(token, score, rivals[:count]))
    return results


def _sample_alike(all_logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """Applies, in order: penalties, bias, the mask, temperature, top-k, top-p, min-p."""
    logits = all_logits[_beside(all_logits, [draw.logit_row for draw in draws])]  # a copy
    _penalize(logits, draws)
    _bias(logits, draws)
    _mask(logits, draws)
    peak, tokens = logits.max(1)  # the first of equals; NaN if there is one
    if draws[0].sampling.temperature:
        tokens = _draw(logits, peak, draws)
    return tokens.where(peak.isfinite(), NO_TOKEN)


def _draw(logits: torch.Tensor, peak: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    settings = [draw.sampling for draw in draws]
    columns = [(min(1 / s.temperature, 1e30), s.top_p, s.min_p) for s in settings]
    inverse, top_p, min_p = _beside(logits, columns, np.float32).T[..., None]
    ids = None
    if 0 < settings[0].top_k < logits.shape[1]:
        ids = _best(logits, max(s.top_k for s in settings))
        top_k = _beside(logits, [s.top_k for s in settings])[:, None]
        beyond = torch.arange(ids.shape[1], device=ids.device) >= top_k
        logits = logits.gather(1, ids).masked_fill(beyond, -torch.inf)
    weights = ((logits - peak[:, None]) * inverse).exp()  # the largest is 1
    bar = min_p
    if settings[0].top_p < 1:
        ranked = weights.sort(1, descending=True).values if ids is None else weights
        sums = ranked.cumsum(1)
        # A token is in the nucleus if those above it weigh less than top_p.
        last = (sums[:, :-1] < sums[:, -1:] * top_p).sum(1, keepdim=True)
        bar = bar.maximum(ranked.gather(1, last))
    chances = [
        uniform(d.sampling.seed, d.sampling.sample, len(d.history) - d.prompt_length, 0)
        for d in draws
    ]
    precise = np.float32 if logits.is_mps else np.float64
    index = _pick(weights.where(weights >= bar, 0), _beside(logits, chances, precise)[:, None])
    return (index if ids is None else ids.gather(1, index))[:, 0]


def _pick(weights: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """Where each row's running sum passes that share of its total: first the block, then within."""
    blocks = pad(weights, (0, -weights.shape[1] % _BLOCK)).view(len(weights), -1, _BLOCK)
    masses = blocks.sum(2).to(chances.dtype)
    block, rest = _passing(masses, chances * masses.sum(1, keepdim=True))
    inner = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + _passing(inner.to(chances.dtype), rest)[0]


def _passing(masses: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The last index with any mass that starts at or before the target, and what is left of it."""
    rest = target - (masses.cumsum(1) - masses)
    places = torch.arange(masses.shape[1], device=masses.device)
    index = (places * ((masses > 0) & (rest >= 0))).amax(1, keepdim=True)
    return index, rest.gather(1, index)


def _best(logits: torch.Tensor, count: int) -> torch.Tensor:
    """The most likely ids, best first. Each key ends with its id, so ties go to the lower."""
    bits = (logits + 0.0).view(torch.int32)  # -0.0 becomes 0.0
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # these integers sort as the floats do
    keys = (ordered.long() << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count, 1).indices


def _penalize(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    """The repetition penalty counts the prompt too; presence and frequency count only the reply."""
    places, amounts = [], []
    for row, draw in enumerate(draws):
        if not _penalizes(s := draw.sampling):
            continue
        start = max(len(draw.history) - s.penalty_window, 0) if s.penalty_window > 0 else 0
        ids, which = np.unique(np.asarray(draw.history)[start:], return_inverse=True)
        reply = which[max(draw.prompt_length - start, 0) :]
        replies = np.bincount(reply, minlength=len(ids)).astype(np.float32)
        cost = np.where(replies, s.presence_penalty + s.frequency_penalty * replies, 0)
        places.append(row * logits.shape[1] + ids.astype(np.int64))
        amounts.append(np.stack([np.full(len(ids), s.repetition_penalty), cost]))
    if places:
        flat, at = logits.view(-1), _beside(logits, np.concatenate(places))
        factor, costs = _beside(logits, np.hstack(amounts), np.float32)
        seen = flat[at]
        flat[at] = torch.where(seen > 0, seen / factor, seen * factor) - costs


def _penalizes(s: Sampling) -> bool:
    return s.repetition_penalty != 1 or bool(s.presence_penalty or s.frequency_penalty)


def _bias(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    """Adds `logit_bias`, which may cover the vocabulary. Replies share its table if they can."""
    tables, places, biases = {}, [], []
    for row, draw in enumerate(draws):
        if pairs := draw.sampling.logit_bias:
            if id(pairs) not in tables:
                tables[id(pairs)] = np.fromiter(pairs, "i8,f4", len(pairs))
            places.append(row * logits.shape[1] + tables[id(pairs)]["f0"])
            biases.append(tables[id(pairs)]["f1"])
    if places:
        at = _beside(logits, np.concatenate(places))
        logits.view(-1).index_add_(0, at, _beside(logits, np.concatenate(biases), np.float32))


def _mask(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    """Bans the tokens that a draw does not allow, and those beyond the end of its mask."""
    if all(draw.allowed is None for draw in draws):
        return
    words = np.full((len(draws), -(-logits.shape[1] // 32)), -1, np.int32)
    for own, draw in zip(words, draws, strict=True):
        if draw.allowed is not None:
            own[: len(draw.allowed)], own[len(draw.allowed) :] = draw.allowed[: len(own)], 0
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = upload(words, logits.device)[..., None] >> shifts & 1
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _beside(tensor: torch.Tensor, values: ArrayLike, dtype: DTypeLike = np.int64) -> torch.Tensor:
    """The values, on the tensor's device."""
    return upload(np.asarray(values, dtype), tensor.device)
