"""`treadle convert`: writes a model as a GGUF file."""

from typing import Annotated

import treadle
from treadle.cli.declaring import Flag
from treadle.cli.flags import Source, Threads
from treadle.cli.terminal import progress_bars
from treadle.conversion import RECIPES, own_mmproj


def convert(
    source: Source,
    recipe: Annotated[str, Flag(f"One of {', '.join(RECIPES)}.", ("--type",), metavar="RECIPE")],
    output: Annotated[str, Flag("The GGUF file to write.", ("--output", "-o"), metavar="FILE")],
    context: Annotated[int | None, Flag("The length that the file declares.")] = None,
    threads: Threads = None,
    allow_differences: Annotated[
        bool, Flag("Let llama.cpp load a file that it would run differently.")
    ] = False,
) -> None:
    """Write a model as a GGUF file, quantised or not.

    The source must be in floats. A vision tower goes beside it, as mmproj-NAME.gguf.
    """
    with progress_bars() as progress:
        path = treadle.convert(
            source,
            output,
            recipe,
            context=context,
            threads=threads,
            progress=progress,
            allow_differences=allow_differences,
        )
    print(f"{path}: {path.stat().st_size / 1e6:,.1f} MB")
    # It is written after the model, so an older one is not this conversion's.
    tower = path.with_name(own_mmproj(path.name))
    if tower.is_file() and tower.stat().st_mtime_ns >= path.stat().st_mtime_ns:
        print(f"{tower}: {tower.stat().st_size / 1e6:,.1f} MB, the vision tower")
