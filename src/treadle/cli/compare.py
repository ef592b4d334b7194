"""`treadle compare`: how far models are from the first of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

import treadle
from treadle.cli.command import Argument
from treadle.cli.flags import (
    SOURCE_HELP,
    GenerationFlags,
    JsonLines,
    LoadFlags,
    PromptFlags,
    model_flag,
)
from treadle.cli.terminal import complain, print_event, progress_bars
from treadle.options import Option
from treadle.system.textfiles import read_text

_SLICE = 32  # positions that are held in float64 at a time
_COLUMNS = {"perplexity": "{:.4f}", "kl": "{:.6f}", "top_token_agreement": "{:.2%}"}


def compare(
    sources: Annotated[Sequence[str], model_flag(f"Give two or more. {SOURCE_HELP}")],
    prompting: PromptFlags,
    generation: GenerationFlags,
    loading: LoadFlags,
    prompts: Annotated[Sequence[str], Argument("[PROMPT]...")] = (),
    text: Annotated[Path | None, Option("A text file to measure on.")] = None,
    window: Annotated[int, Option("Tokens of the text that are read at a time.", low=2)] = 512,
    as_json: JsonLines = False,
) -> None:
    """Measure models against the first, on a text or on prompts.

    --quantize applies to all but the first. Replies are side by side, and greedy by default.
    """
    if len(sources) < 2:
        raise treadle.InputError("compare needs at least two models: -m A -m B")
    if text is None and not prompts:
        raise treadle.InputError("give a file with --text, some prompts, or both")
    loading.refuse_adapters()
    content = None if text is None else read_text(text)
    options: dict[str, Any] = {"temperature": 0, "max_new_tokens": 128} | generation
    suffix = f" ({recipe})" if (recipe := loading.get("quantize")) else ""
    names = [sources[0], *(source + suffix for source in sources[1:])]
    with ExitStack() as stack:
        models = [stack.enter_context(loading.load(sources[0], quantize=None))]
        models += [stack.enter_context(loading.load(source)) for source in sources[1:]]
        if content is not None:
            _show_measures(names, _measure(models, content, window), as_json)
        if prompts:
            inputs = [prompting.prompt(prompt) for prompt in prompts]
            columns = [model.generate_batch(inputs, **options) for model in models]
            for prompt, *replies in zip(prompts, *columns, strict=True):
                _show_replies(names, prompt, replies, as_json)


def _show_measures(names: list[str], results: list[dict[str, Any]], as_json: bool) -> None:
    rows = []
    for name, result in zip(names, results, strict=True):
        if as_json:
            print_event("measures", model=name, **result)
        cells = (
            "-" if result[k] is None else form.format(result[k]) for k, form in _COLUMNS.items()
        )
        rows.append([name, str(result["tokens"]), *cells])
    if not as_json:
        _print_table(None, ["Model", "Tokens", "Perplexity", "KL", "Same top token"], rows)


def _show_replies(
    names: list[str], prompt: str, replies: Sequence[treadle.Generation], as_json: bool
) -> None:
    if error := next((each.error for r in replies for each in r.samples if each.error), None):
        raise treadle.InputError(error)
    rows = [*zip(*([sample.text for sample in reply.samples] for reply in replies), strict=True)]
    if as_json:
        for sample, texts in enumerate(rows):
            print_event("replies", prompt=prompt, sample=sample, models=names, texts=texts)
    else:
        _print_table(prompt, names, rows)


def _print_table(title: str | None, headings: list[str], rows: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, title=title, title_justify="left")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)


def _measure(models: list[treadle.Model], text: str, window: int) -> list[dict[str, Any]]:
    """Each model's perplexity on a text, and its KL divergence from and agreement with the first.

    A model with another vocabulary than the first gets only a perplexity, on its own tokens.
    """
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
    """The measures of models that share their tokens, averaged over every predicted position."""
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
