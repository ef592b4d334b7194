"""Perplexity on a text, and how far models' predictions are from the first model's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import treadle
from treadle.cli.terminal import complain, progress_bars

_SLICE = 32  # positions that are held in float64 at a time


def measure(models: list[treadle.Model], text: str, window: int) -> list[dict[str, Any]]:
    """Models with another vocabulary than the first get only a perplexity, on their own tokens."""
    window = min(window, *(model.config.context for model in models))
    windows = [_windows(model.tokenizer, text, window) for model in models]
    readings = [(model.config.vocab_size, own) for model, own in zip(models, windows, strict=True)]
    alike = [index for index, reading in enumerate(readings) if reading == readings[0]]
    results = dict(zip(alike, _means([models[i] for i in alike], windows[0]), strict=True))
    for index in sorted(set(range(len(models))) - set(alike)):
        complain(f"model {index + 1} has other tokens than the first, so no KL or agreement")
        [alone] = _means([models[index]], windows[index])
        results[index] = alone | {"kl": None, "top_token_agreement": None}
    return [results[index] for index in range(len(models))]


def _windows(tokenizer: treadle.Tokenizer, text: str, size: int) -> list[list[int]]:
    """Consecutive parts of the text, each after a BOS if the model expects one."""
    start = [i for i in tokenizer.encode("") if i == tokenizer.bos_token_id][:1]
    ids = tokenizer.encode(text, add_special_tokens=False, parse_special=False)
    step = max(1, size - len(start))
    windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
    windows = [window for window in windows if len(window) > 1]
    if not windows:
        raise treadle.InputError(f"the text has {len(ids)} tokens, too few to predict any")
    return windows


def _means(models: list[treadle.Model], windows: list[list[int]]) -> list[dict[str, Any]]:
    sums = np.zeros((len(models), 3))
    with progress_bars(in_bytes=False) as progress:
        for done, ids in enumerate(windows):
            progress("Measuring", done, len(windows))
            reference = models[0].logits(ids[:-1])
            for index, model in enumerate(models):
                logits = model.logits(ids[:-1]) if index else reference
                sums[index] += np.sum([*_sums(reference, logits, ids[1:])], axis=0)
        progress("Measuring", len(windows), len(windows))
    count = sum(len(ids) - 1 for ids in windows)
    return [
        {"tokens": count, "perplexity": np.exp(loss), "kl": kl, "top_token_agreement": agreement}
        for loss, kl, agreement in sums / count
    ]


def _sums(
    reference: NDArray[np.float32], logits: NDArray[np.float32], targets: list[int]
) -> Iterator[tuple[float, float, float]]:
    """The loss, the KL divergence from the reference, and the agreements, slice by slice."""
    for at in range(0, len(targets), _SLICE):
        p, q = _log_softmax(reference[at : at + _SLICE]), _log_softmax(logits[at : at + _SLICE])
        loss = -q[np.arange(len(q)), targets[at : at + _SLICE]].sum()
        yield loss, (np.exp(p) * (p - q)).sum(), (p.argmax(-1) == q.argmax(-1)).sum()


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
