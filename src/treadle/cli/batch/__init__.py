"""`treadle batch`: answers a file of prompts, and resumes after an interruption."""

from pathlib import Path
from typing import Annotated

import click

import treadle
from treadle.cli.batch.flags import ClusterFlags
from treadle.cli.declaring import Argument, Flag
from treadle.cli.flags import LoadFlags, PromptFlags, ReplyFlags, Source
from treadle.cli.formats import JsonSchema, schema_options


def batch(
    path: Annotated[Path, Argument("INPUT")],
    output: Annotated[
        Path,
        Flag("JSON Lines, or CSV or TSV by its name, in the input's order.", ("--output", "-o")),
    ],
    form: PromptFlags,
    reply: ReplyFlags,
    loading: LoadFlags,
    cluster: ClusterFlags,
    source: Source = treadle.DEFAULT_MODEL,
    template: Annotated[
        str | None, Flag('Builds each prompt from columns, as in "Classify: {text}".')
    ] = None,
    json_schema: JsonSchema = None,
    input_format: Annotated[
        str | None, Flag("csv, json, lines or parquet. By default, as its name or content shows.")
    ] = None,
    overwrite: Annotated[bool, Flag("Discard what the output holds, and start again.")] = False,
) -> None:
    """Answer a file of prompts.

    INPUT is CSV, TSV, JSON, JSON Lines, Parquet, OpenAI's batch format, or a prompt on each line.
    - is standard input or output. Run again, it computes only what is missing or changed.
    """
    from treadle.cli.batch.answering import Work  # the other commands need neither
    from treadle.cli.batch.job import Job

    work = Work(source, reply.options(**schema_options(json_schema)))
    job = Job(path, input_format, template, form, work)
    if not job.run(output, overwrite, loading, cluster):
        raise click.exceptions.Exit(1)
