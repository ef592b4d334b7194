"""`treadle run`: answers prompts given on the command line."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import treadle
from treadle.cli.flags import LoadFlags, PromptFlags, ReplyFlags, Source, with_flag_groups
from treadle.cli.printing import ReplyPrinter
from treadle.cli.records import json_line, reply_record
from treadle.cli.terminal import say
from treadle.textfiles import read_json


@with_flag_groups
def run(
    prompts: Annotated[list[str], typer.Argument(metavar="PROMPT...")],
    form: PromptFlags,
    reply: ReplyFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", help="A JPEG or PNG file for every prompt. Repeatable."),
    ] = None,
    json_schema: Annotated[
        str | None, typer.Option(help="A JSON schema that replies must fit, or its file.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Answer all the prompts this often.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
    stats: Annotated[bool, typer.Option("--stats", help="Report on pages and speed.")] = False,
) -> None:
    """Answer each prompt as a user message, in one batch, with up to 128 tokens by default."""
    options = reply.options(max_new_tokens=128, images=images)
    if json_schema is not None:
        options["response_format"] = {"type": "json_schema", "schema": _schema(json_schema)}
    started = time.perf_counter()
    with loading.load(source) as model:
        if as_json:
            _event("load", model=source, seconds=time.perf_counter() - started, **_setup(model))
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
            (_print_events if as_json else _print_texts)(prompts, results, number)
        if stats:
            _report(model.stats(), replies, time.perf_counter() - started, as_json)
    if any(each.error for each in replies):
        raise typer.Exit(1)


def _schema(given: str) -> object:
    if not given.lstrip().startswith("{"):
        return read_json(Path(given), error=treadle.InputError)
    try:
        return json.loads(given)
    except (ValueError, RecursionError) as error:
        raise treadle.InputError(f"--json-schema is not valid JSON: {error}") from None


def _stream(
    model: treadle.Model, prompt: str | list[dict[str, str]], options: treadle.GenerationOptions
) -> treadle.Generation:
    printer = ReplyPrinter()
    for delta in model.stream(prompt, **options):
        printer.show(delta)
    print(flush=True)
    assert delta.result
    return delta.result


def _print_texts(prompts: list[str], results: list[treadle.Generation], run: int) -> None:
    blocks = []
    for index, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        _report_error(index, result)
        for reasoning in filter(None, (sample.reasoning for sample in result.samples)):
            say(f"{reasoning}\n")
        heading = f"> {prompt}\n" if len(prompts) > 1 else ""
        blocks += [heading + sample.text for sample in result.samples if not sample.error]
    if blocks:
        print("\n\n".join(blocks), flush=True)


def _print_events(prompts: list[str], results: list[treadle.Generation], run: int) -> None:
    for index, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        _report_error(index, result)
        for number, sample in enumerate(result.samples):
            origin = {"run": run, "request": index, "sample": number, "prompt": prompt}
            _event("generation", **origin, **reply_record(sample), timings=asdict(sample.timings))


def _report_error(index: int, result: treadle.Generation) -> None:
    if error := next((sample.error for sample in result.samples if sample.error), None):
        say(f"treadle: prompt {index + 1}: {error}")


def _event(kind: str, **fields: Any) -> None:
    print(json_line({"event": kind, **fields}), flush=True)


def _setup(model: treadle.Model) -> dict[str, Any]:
    config, stats = model.config, model.stats()
    return {
        "architecture": config.architecture,
        "context": config.context,
        "threads": stats.threads,
        "kernels": stats.kernels,
    }


def _report(
    stats: treadle.Stats, replies: list[treadle.Generation], seconds: float, as_json: bool
) -> None:
    waits = [reply.timings.time_to_first_token for reply in replies if reply.token_ids]
    first_token = sum(waits) / max(len(waits), 1)
    speed = sum(len(reply.token_ids) for reply in replies) / seconds
    if as_json:
        _event("stats", **asdict(stats), time_to_first_token=first_token, tokens_per_second=speed)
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
