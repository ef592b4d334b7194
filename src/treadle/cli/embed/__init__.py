"""`treadle embed`: turns a file of texts into vectors."""

from pathlib import Path
from typing import Annotated

from treadle.cli.command import Argument
from treadle.cli.flags import SOURCE_HELP, LoadFlags, model_flag
from treadle.options import Option

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(
    path: Annotated[Path, Argument("INPUT")],
    output: Annotated[
        Path, Option(".npy, .jsonl or .parquet, in the input's order.", flags=("--output", "-o"))
    ],
    loading: LoadFlags,
    # It has no environment variable, since TREADLE_MODEL names a model that generates.
    source: Annotated[str, model_flag(SOURCE_HELP)] = DEFAULT_MODEL,
    template: Annotated[
        str | None, Option('Builds each text from columns, as in "{title}: {body}".')
    ] = None,
    prompt_name: Annotated[str | None, Option("One of the model's prompts, such as query.")] = None,
    prompt: Annotated[str | None, Option("Goes before each text.")] = None,
    dimensions: Annotated[int | None, Option("Keep only the first so many.", low=1)] = None,
    normalize: Annotated[
        bool | None, Option("Scale vectors to length 1. By default, as the model does.")
    ] = None,
    truncate: Annotated[bool, Option("Cut texts that are over the model's limit.")] = False,
    input_format: Annotated[
        str | None, Option("csv, json, lines or parquet. By default, as its name or content shows.")
    ] = None,
    overwrite: Annotated[bool, Option("Replace the output if it exists.")] = False,
) -> None:
    """Turn a file of texts into vectors.

    INPUT is CSV, TSV, JSON, JSON Lines or Parquet with a column `text`, or a text on each line.
    - is standard input, or standard output in JSON Lines.
    """
    from treadle.cli.embed.job import embed_file  # the other commands do not need it

    options = {"prompt_name": prompt_name, "prompt": prompt, "dimensions": dimensions}
    embed_file(
        path,
        input_format,
        template,
        output,
        overwrite,
        lambda: loading.load(source),
        {**options, "normalize": normalize, "truncate": truncate},
    )
