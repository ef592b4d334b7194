"""`treadle run`: answers prompts given on the command line."""

import os
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import click
from click.core import ParameterSource

import treadle
from treadle.cli import stdin
from treadle.cli.command import Argument
from treadle.cli.flags import GenerationFlags, JsonLines, JsonSchema, LoadFlags, PromptFlags, Source
from treadle.cli.replies import ReplyPrinter, fail_if_cut, reply_record
from treadle.cli.terminal import complain, print_event, say
from treadle.options import Option

_DEFAULT_TOKENS = 128
Samples = list[treadle.Generation]  # the replies to one prompt

# Other programs take the model as their first argument, so `run` looks out for one there.
_FAMILY = (  # names that are models on their own, too
    r"(code|tiny|open|medi?)?(llama|gemma|qwen|mistral)|mixtral|codestral|devstral|magistral|"
    r"ministral|deepseek|llava|moondream|smollm|starcoder|vicuna|qwq|command-[ra]"
)
_FAMILY_OR_WORD = (
    "gpt|phi|granite|falcon|orca|dolphin|hermes|olmo|glm|pythia"  # a model if more follows
)
_SURELY_A_MODEL = re.compile(
    rf"""(({_FAMILY}) (?![a-z]) | ({_FAMILY_OR_WORD}) [\d-]) [\w.:-]* (?<![.:])
    | \S+ \.gguf
    | (https?://)? (hf\.co|huggingface\.co) / \S+
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LIKELY_A_MODEL = re.compile(
    r"""(~|\.\.?)? (/[\w.@+-]+)+ /? | [\w.-]{2,} /           # a path
    | [a-z] [\w.-]* / (?=.*[\d-]) [a-z] [\w./-]+ (:[\w.-]+)?  # a hub id, unlike TCP/IP
    | [a-z] [\w.-]* : (latest | [\d.x]+ [bm] [\w.-]*)         # a name with a tag: yi:6b
    """,
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
# Such as exaone3.5, but also base64: it takes a question after it to tell them apart.
_VERSIONED = re.compile(r"[a-z]{3}[a-z_-]*\d[\w.-]*|[a-z][\w.-]*/[a-z][\w.-]{3,}", re.ASCII)


def run(
    prompting: PromptFlags,
    generation: GenerationFlags,
    loading: LoadFlags,
    prompts: Annotated[Sequence[str], Argument("PROMPT...")] = (),
    source: Source = treadle.DEFAULT_MODEL,
    images: Annotated[
        Sequence[str],
        Option("A JPEG, PNG, WebP or GIF for every prompt.", flags=("--image",), metavar="FILE"),
    ] = (),
    json_schema: JsonSchema = None,
    runs: Annotated[int, Option("Answer all the prompts this often.", low=1)] = 1,
    as_json: JsonLines = False,
    stats: Annotated[bool, Option("Report on pages and speed.")] = False,
) -> None:
    """Answer prompts, and exit.

    Each is a user message, and gets up to 128 tokens by default, or all that a schema needs. Piped
    text goes before each prompt, or in the place of -.
    """
    if click.get_current_context().get_parameter_source("source") != ParameterSource.COMMANDLINE:
        _refuse_model_names(prompts)
    generation.use_lone_adapter(loading)
    options = generation.with_schema(json_schema)
    options["images"] = images
    prompts, texts = _with_piped_text(list(prompts))
    started = time.perf_counter()
    with loading.load(source) as model:
        if as_json:
            _print_load(model, source, time.perf_counter() - started)
        usual = _DEFAULT_TOKENS if json_schema is None else model.config.context
        limit = model.default_options.get("max_new_tokens", usual)
        options.setdefault("max_new_tokens", limit)
        inputs = [prompting.prompt(text) for text in texts]
        replies: list[treadle.Generation] = []
        started = time.perf_counter()
        for number in range(runs):
            if number and not as_json:
                print()
            is_streamed = len(inputs) == 1 and not as_json and options.get("n", 1) == 1
            if is_streamed:
                results = [_stream(model, inputs[0], options)]
            else:
                results = model.generate_batch(inputs, **options)
            answers = [
                [fail_if_cut(each, options) for each in result.samples] for result in results
            ]
            replies += (sample for samples in answers for sample in samples)
            _report_errors(answers)
            if as_json:
                _print_events(texts, answers, number)
            elif not is_streamed:
                _print_texts(prompts, answers)
        if "max_new_tokens" not in generation and not as_json:
            _report_cuts(replies, limit)
        if stats:
            _report_stats(model.stats(), replies, time.perf_counter() - started, as_json)
    if stdin.has_unread_text():
        raise treadle.InputError(
            "text came on standard input too late to join the prompt: give - as a prompt to wait"
        )
    if any(each.error for each in replies):
        raise click.exceptions.Exit(1)


def _refuse_model_names(prompts: Sequence[str]) -> None:
    """Refuses a prompt that is surely a model, and a first one that is likely a model or file."""
    is_question_next = len(prompts) > 1 and bool(re.search(r"[\s?]", prompts[1]))
    for place, text in enumerate(prompts):
        is_first, quoted = place == 0, shlex.quote(text)
        # `os.path` takes text that is too long for a path, where `Path` raises.
        is_file = os.path.isfile(text)  # noqa: PTH113
        is_model = os.path.isfile(f"{text}/config.json") or (is_file and text.endswith(".gguf"))  # noqa: PTH113
        is_alike = _LIKELY_A_MODEL.fullmatch(text) or (
            is_question_next and _VERSIONED.fullmatch(text)
        )
        if is_file and not is_model and is_first and re.search(r"[./]", text):
            advice = f"is a file. For its text, end the command with `< {quoted}`"
        elif is_model or _SURELY_A_MODEL.fullmatch(text) or (is_first and is_alike):
            advice = "looks like a model. A model goes after -m, as a hub id, folder or GGUF file"
        else:
            continue
        raise click.UsageError(f"{quoted} {advice}. If it is a prompt, name the model with -m.")


def _with_piped_text(prompts: list[str]) -> tuple[list[str], list[str]]:
    """The prompts as headings show them, and as the model gets them."""
    if not prompts:
        if not (stdin.is_redirected() and (text := stdin.read_text())):
            raise click.UsageError("Give a PROMPT, or pipe one in.")
        return [text], [text]
    if "-" in prompts:
        text = stdin.read_text()
        prompts = [text if prompt == "-" else prompt for prompt in prompts]
        return prompts, prompts
    if not (text := stdin.read_if_piped()).strip():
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
    model: treadle.Model, prompt: str | list[dict[str, str]], options: dict[str, Any]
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
