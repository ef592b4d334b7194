"""`treadle run`: answers prompts given on the command line."""

import re
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import treadle
from treadle.cli.declaring import Argument, Flag
from treadle.cli.flags import JsonLines, LoadFlags, PromptFlags, ReplyFlags, Source, parse_json
from treadle.cli.printing import ReplyPrinter
from treadle.cli.records import print_event, reply_record
from treadle.cli.terminal import complain, say
from treadle.textfiles import read_json

_DEFAULT_TOKENS = 128


def run(
    prompts: Annotated[list[str], Argument("PROMPT...")],
    form: PromptFlags,
    reply: ReplyFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    images: Annotated[
        list[str] | None,
        Flag("A JPEG or PNG for every prompt. Repeatable.", ("--image",), metavar="FILE"),
    ] = None,
    json_schema: Annotated[
        str | None, Flag("A JSON schema that replies must fit, or its file.")
    ] = None,
    runs: Annotated[int, Flag("Answer all the prompts this often.", least=1)] = 1,
    as_json: JsonLines = False,
    stats: Annotated[bool, Flag("Report on pages and speed.")] = False,
) -> None:
    """Answer prompts, and exit.

    Each is a user message, and gets up to 128 tokens by default. - stands for standard input.
    """
    if source == treadle.DEFAULT_MODEL and _looks_like_a_model(prompts[0]):
        complain(f"{prompts[0]} is taken as a prompt. A model goes after -m.")
    if "-" in prompts:
        piped = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        prompts = [piped if text == "-" else text for text in prompts]
    options = reply.options(max_new_tokens=_DEFAULT_TOKENS, images=images)
    if json_schema is not None:
        options["response_format"] = {"type": "json_schema", "schema": _schema(json_schema)}
    started = time.perf_counter()
    with loading.load(source) as model:
        if as_json:
            _print_load(model, source, time.perf_counter() - started)
        inputs = [form.prompt(text) for text in prompts]
        replies: list[treadle.Generation] = []
        started = time.perf_counter()
        for number in range(runs):
            if number and not as_json:
                print()
            if len(inputs) == 1 and not as_json and reply.n in (None, 1):
                replies.append(_stream(model, inputs[0], options))
                continue
            results = model.generate_batch(inputs, **options)
            replies += (sample for result in results for sample in result.samples)
            _report_errors(results)
            if as_json:
                _print_events(prompts, results, number)
            else:
                _print_texts(prompts, results)
        if reply.max_new_tokens is None and not as_json and any(map(_met_default_limit, replies)):
            complain(f"a reply was cut at {_DEFAULT_TOKENS} tokens: --max-new-tokens allows more")
        if stats:
            _report_stats(model.stats(), replies, time.perf_counter() - started, as_json)
    if any(each.error for each in replies):
        sys.exit(1)


def _looks_like_a_model(text: str) -> bool:
    """A hub id or a path: other programs take the model as their first argument."""
    return bool(re.fullmatch(r"[\w.~-]*(/[\w.-]+)+/?(:[\w.-]+)?|\S+\.gguf", text))


def _met_default_limit(reply: treadle.Generation) -> bool:
    return reply.finish_reason == "length" and len(reply.token_ids) == _DEFAULT_TOKENS


def _schema(given: str) -> object:
    if given.lstrip().startswith("{"):
        return parse_json("--json-schema", given)
    return read_json(Path(given), error=treadle.InputError)


def _stream(
    model: treadle.Model, prompt: str | list[dict[str, str]], options: treadle.GenerationOptions
) -> treadle.Generation:
    printer = ReplyPrinter()
    for delta in model.stream(prompt, **options):
        printer.show(delta)
    print(flush=True)
    assert delta.result
    return delta.result


def _print_texts(prompts: list[str], results: list[treadle.Generation]) -> None:
    blocks = []
    for prompt, result in zip(prompts, results, strict=True):
        for reasoning in filter(None, (sample.reasoning for sample in result.samples)):
            say(f"{reasoning}\n")
        heading = f"> {prompt}\n" if len(prompts) > 1 else ""
        blocks += [heading + sample.text for sample in result.samples if not sample.error]
    if blocks:
        print("\n\n".join(blocks), flush=True)


def _print_events(prompts: list[str], results: list[treadle.Generation], run: int) -> None:
    for index, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        for number, sample in enumerate(result.samples):
            origin = {"run": run, "request": index, "sample": number, "prompt": prompt}
            print_event(
                "generation", **origin, **reply_record(sample), timings=asdict(sample.timings)
            )


def _report_errors(results: list[treadle.Generation]) -> None:
    for number, result in enumerate(results, 1):
        if error := next((sample.error for sample in result.samples if sample.error), None):
            complain(f"prompt {number}: {error}")


def _print_load(model: treadle.Model, source: str, seconds: float) -> None:
    config, stats = model.config, model.stats()
    print_event(
        "load",
        model=source,
        seconds=seconds,
        architecture=config.architecture,
        context=config.context,
        threads=stats.threads,
        kernels=stats.kernels,
    )


def _report_stats(
    stats: treadle.Stats, replies: list[treadle.Generation], seconds: float, as_json: bool
) -> None:
    waits = [reply.timings.time_to_first_token for reply in replies if reply.token_ids]
    first_token = sum(waits) / max(len(waits), 1)
    speed = sum(len(reply.token_ids) for reply in replies) / seconds
    if as_json:
        print_event(
            "stats", **asdict(stats), time_to_first_token=first_token, tokens_per_second=speed
        )
        return
    pool = f"{stats.pool_pages} pages of {stats.page_size} tokens ({stats.pool_mib:,.1f} MiB)"
    lines = {
        "pool size": pool,
        "peak active requests": stats.peak_active,
        "largest decode batch": stats.largest_decode_batch,
        "peak pages": stats.peak_pages,
        "admission waits": stats.admission_waits,
        "preemptions": stats.preemptions,
        "cached prompt tokens": stats.cached_tokens,
        "accepted drafts": f"{stats.accepted_tokens} of {stats.drafted_tokens}",
        "free pages at the end": stats.free_pages,
        "time to first token": f"{first_token * 1000:,.1f} ms (mean)",
        "tokens per second": f"{speed:,.1f} (all replies, prompts' time included)",
    }
    say("\n".join(f"{label + ':':<24}{value}" for label, value in lines.items()))
