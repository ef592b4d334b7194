"""`treadle convert`: writes a model as a GGUF file."""

from typing import Annotated

import treadle
from treadle.cli.flags import LOAD_OPTIONS, Source
from treadle.cli.terminal import progress_bars
from treadle.conversion import RECIPES, own_mmproj
from treadle.options import Option


def convert(
    source: Source,
    output: Annotated[
        str, Option("The GGUF file to write.", flags=("--output", "-o"), metavar="FILE")
    ],
    recipe: Annotated[
        str | None, Option(f"One of {', '.join(RECIPES)}.", flags=("--type",), metavar="RECIPE")
    ] = None,
    bits: Annotated[float | None, Option("The most bits for each weight, in the mean.")] = None,
    size: Annotated[
        str | None, Option("The largest size of the file, as in 700MB or 2GiB.", metavar="SIZE")
    ] = None,
    calibration: Annotated[
        str | None, Option("A text file to fit the rounding to.", metavar="FILE")
    ] = None,
    imatrix: Annotated[
        str | None, Option("llama.cpp's importance matrix, in place of a text.", metavar="FILE")
    ] = None,
    adapter: Annotated[
        str | None, Option("A LoRA adapter to merge into the weights.", metavar="SOURCE")
    ] = None,
    context: Annotated[int | None, Option("The length that the file declares.")] = None,
    threads: Annotated[int | None, LOAD_OPTIONS["threads"]] = None,
    allow_differences: Annotated[
        bool, Option("Let llama.cpp load a file that it would run differently.")
    ] = False,
) -> None:
    """Write a model as a GGUF file, quantised or not.

    Give one of --type, --bits and --size. The last two choose each tensor's type by the harm that
    its rounding does. The source must be in floats. A vision tower goes beside it, as
    mmproj-NAME.gguf.
    """
    with progress_bars() as progress:
        path = treadle.convert(
            source,
            output,
            recipe,
            bits=bits,
            size=size,
            calibration=calibration,
            imatrix=imatrix,
            adapter=adapter,
            context=context,
            threads=threads,
            progress=progress,
            allow_differences=allow_differences,
        )
    print(f"{path}: {path.stat().st_size / 1e6:,.1f} MB")
    # A vision tower is written after its model, so an older file is not this conversion's.
    tower = path.with_name(own_mmproj(path.name))
    if tower.is_file() and tower.stat().st_mtime_ns >= path.stat().st_mtime_ns:
        print(f"{tower}: {tower.stat().st_size / 1e6:,.1f} MB, the vision tower")
