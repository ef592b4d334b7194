"""`treadle run`: answers prompts given on the command line."""

import time
from dataclasses import asdict
from typing import Annotated

import click
from click.core import ParameterSource

import treadle
from treadle.cli import piped
from treadle.cli.declaring import Argument, Flag
from treadle.cli.flags import JsonLines, LoadFlags, PromptFlags, ReplyFlags, Source
from treadle.cli.formats import JsonSchema, checked, schema_options
from treadle.cli.model_names import refuse_model_names
from treadle.cli.printing import ReplyPrinter
from treadle.cli.records import print_event, reply_record
from treadle.cli.terminal import complain, say

_DEFAULT_TOKENS = 128
Samples = list[treadle.Generation]  # the replies to one prompt


def run(
    form: PromptFlags,
    reply: ReplyFlags,
    loading: LoadFlags,
    prompts: Annotated[list[str] | None, Argument("PROMPT...")] = None,
    source: Source = treadle.DEFAULT_MODEL,
    images: Annotated[
        list[str] | None,
        Flag(
            "A JPEG, PNG, WebP or GIF for every prompt. Repeatable.", ("--image",), metavar="FILE"
        ),
    ] = None,
    json_schema: JsonSchema = None,
    runs: Annotated[int, Flag("Answer all the prompts this often.", least=1)] = 1,
    as_json: JsonLines = False,
    stats: Annotated[bool, Flag("Report on pages and speed.")] = False,
) -> None:
    """Answer prompts, and exit.

    Each is a user message, and gets up to 128 tokens by default, or all that a schema needs. Piped
    text goes before each prompt, or in the place of -.
    """
    if click.get_current_context().get_parameter_source("source") != ParameterSource.COMMANDLINE:
        refuse_model_names(prompts or [])
    options = reply.options(images=images, **schema_options(json_schema))
    prompts, texts = _with_piped_text(prompts or [])
    started = time.perf_counter()
    with loading.load(source) as model:
        if as_json:
            _print_load(model, source, time.perf_counter() - started)
        limit = _DEFAULT_TOKENS if json_schema is None else model.config.context
        options.setdefault("max_new_tokens", limit)
        inputs = [form.prompt(text) for text in texts]
        replies: list[treadle.Generation] = []
        started = time.perf_counter()
        for number in range(runs):
            if number and not as_json:
                print()
            is_streamed = len(inputs) == 1 and not as_json and reply.n in (None, 1)
            if is_streamed:
                results = [_stream(model, inputs[0], options)]
            else:
                results = model.generate_batch(inputs, **options)
            answers = [[checked(each, options) for each in result.samples] for result in results]
            replies += (sample for samples in answers for sample in samples)
            _report_errors(answers)
            if as_json:
                _print_events(texts, answers, number)
            elif not is_streamed:
                _print_texts(prompts, answers)
        if reply.max_new_tokens is None and not as_json:
            _report_cuts(replies, limit)
        if stats:
            _report_stats(model.stats(), replies, time.perf_counter() - started, as_json)
    if piped.has_come_late():
        raise treadle.InputError(
            "text came on standard input too late to join the prompt: give - as a prompt to wait"
        )
    if any(each.error for each in replies):
        raise click.exceptions.Exit(1)


def _with_piped_text(prompts: list[str]) -> tuple[list[str], list[str]]:
    """The prompts as headings show them, and as the model gets them."""
    if not prompts:
        if not (piped.is_redirected() and (text := piped.whole_text())):
            raise click.UsageError("Give a PROMPT, or pipe one in.")
        return [text], [text]
    if "-" in prompts:
        text = piped.whole_text()
        prompts = [text if prompt == "-" else prompt for prompt in prompts]
        return prompts, prompts
    if not (text := piped.offered_text()).strip():
        return prompts, prompts
    say(f"{len(text):,} characters of standard input go before the prompt")
    return prompts, ["\n\n".join(filter(None, [text, prompt])) for prompt in prompts]


def _report_cuts(replies: list[treadle.Generation], limit: int) -> None:
    cut = [each for each in replies if each.finish_reason == "length" and not each.error]
    if any(len(each.token_ids) == limit for each in cut):
        complain(f"a reply was cut at {limit} tokens: --max-new-tokens allows more")
    elif cut:
        complain("a reply was cut where the context or the KV pool ends")


def _stream(
    model: treadle.Model, prompt: str | list[dict[str, str]], options: treadle.GenerationOptions
) -> treadle.Generation:
    printer = ReplyPrinter()
    for delta in model.stream(prompt, **options):
        printer.show(delta)
    print(flush=True)
    assert delta.result
    return delta.result


def _print_texts(prompts: list[str], answers: list[Samples]) -> None:
    blocks = []
    for prompt, samples in zip(prompts, answers, strict=True):
        for reasoning in filter(None, (sample.reasoning for sample in samples)):
            say(f"{reasoning}\n")
        heading = f"> {prompt}\n" if len(prompts) > 1 else ""
        blocks += [heading + sample.text for sample in samples if not sample.error]
    if blocks:
        print("\n\n".join(blocks), flush=True)


def _print_events(prompts: list[str], answers: list[Samples], run: int) -> None:
    for index, (prompt, samples) in enumerate(zip(prompts, answers, strict=True)):
        for number, sample in enumerate(samples):
            origin = {"run": run, "request": index, "sample": number, "prompt": prompt}
            print_event(
                "generation", **origin, **reply_record(sample), timings=asdict(sample.timings)
            )


def _report_errors(answers: list[Samples]) -> None:
    for number, samples in enumerate(answers, 1):
        if error := next((sample.error for sample in samples if sample.error), None):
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
