"""`treadle batch`: answers a file of prompts, and resumes after an interruption."""

from pathlib import Path
from typing import Annotated

import click

import treadle
from treadle.cli.command import Argument
from treadle.cli.flags import GenerationFlags, JsonSchema, LoadFlags, PromptFlags, Source
from treadle.options import Option


def batch(
    path: Annotated[Path, Argument("INPUT")],
    output: Annotated[
        Path,
        Option(
            "JSON Lines, or CSV or TSV by its name, in the input's order.", flags=("--output", "-o")
        ),
    ],
    prompting: PromptFlags,
    generation: GenerationFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    template: Annotated[
        str | None, Option('Builds each prompt from columns, as in "Classify: {text}".')
    ] = None,
    json_schema: JsonSchema = None,
    input_format: Annotated[
        str | None, Option("csv, json, lines or parquet. By default, as its name or content shows.")
    ] = None,
    overwrite: Annotated[bool, Option("Discard what the output holds, and start again.")] = False,
    ray: Annotated[
        str | None,
        Option("Run on Ray: HOST:PORT, or local.", section="Cluster", metavar="ADDRESS", env=True),
    ] = None,
    workers: Annotated[
        int | None,
        Option("Copies of the model. By default, one a node or a GPU.", section="Cluster", low=1),
    ] = None,
) -> None:
    """Answer a file of prompts.

    INPUT is CSV, TSV, JSON, JSON Lines, Parquet, OpenAI's batch format, or a prompt on each line.
    - is standard input or output. Run again, it computes only what is missing or changed.
    """
    if workers is not None and ray is None:
        raise treadle.InputError("--workers needs --ray, such as --ray local")
    from treadle.cli.batch.executor import BatchExecutor  # the other commands need neither
    from treadle.cli.batch.job import BatchRun

    generation.use_lone_adapter(loading)
    executor = BatchExecutor(source, generation.with_schema(json_schema))
    job = BatchRun(path, input_format, template, prompting, executor, loading.get("adapters", ()))
    if not job.run(output, overwrite, loading, ray, workers):
        raise click.exceptions.Exit(1)
