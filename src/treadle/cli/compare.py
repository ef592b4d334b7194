"""`treadle compare`: how far models are from the first of them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import treadle
from treadle.cli.declaring import Argument, Flag
from treadle.cli.divergence import measure
from treadle.cli.flags import SOURCE_HELP, JsonLines, LoadFlags, PromptFlags, ReplyFlags, model_flag
from treadle.cli.records import print_event
from treadle.system.textfiles import read_text

_COLUMNS = {"perplexity": "{:.4f}", "kl": "{:.6f}", "top_token_agreement": "{:.2%}"}


def compare(
    sources: Annotated[list[str], model_flag(f"Twice or more. {SOURCE_HELP}")],
    form: PromptFlags,
    reply: ReplyFlags,
    loading: LoadFlags,
    prompts: Annotated[list[str] | None, Argument("[PROMPT]...")] = None,
    text: Annotated[Path | None, Flag("A text file to measure on.")] = None,
    window: Annotated[int, Flag("Tokens of the text that are read at a time.", least=2)] = 512,
    as_json: JsonLines = False,
) -> None:
    """Measure models against the first, on a text or on prompts.

    --quantize applies to all but the first. Replies are side by side, and greedy by default.
    """
    if len(sources) < 2:
        raise treadle.InputError("compare needs at least two models: -m A -m B")
    if text is None and not prompts:
        raise treadle.InputError("give a file with --text, some prompts, or both")
    content = None if text is None else read_text(text)
    options = reply.options(temperature=0, max_new_tokens=128)
    suffix = f" ({loading.quantize})" if loading.quantize else ""
    names = [sources[0], *(source + suffix for source in sources[1:])]
    with ExitStack() as stack:
        models = [stack.enter_context(replace(loading, quantize=None).load(sources[0]))]
        models += [stack.enter_context(loading.load(source)) for source in sources[1:]]
        if content is not None:
            _show_measures(names, measure(models, content, window), as_json)
        if prompts:
            inputs = [form.prompt(prompt) for prompt in prompts]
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
