"""Reads llama.cpp's importance matrices: for each tensor, the mean squares of its inputs."""

import math
import re
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.checkpoints.gguf_file import MAGIC, read_header, read_tensors
from treadle.checkpoints.mapped import MappedFile
from treadle.conversion.encoding import Export, StoredFactors
from treadle.conversion.moments import PRIOR_INPUTS, Floats, from_means, uncorrelated
from treadle.errors import InputError, ModelError


class Entry(NamedTuple):
    """Means over the text, for each column of each matrix that a tensor stacks."""

    squares: Floats
    means: Floats | None = None  # of the inputs themselves, which only newer files have
    counts: Floats | None = None  # of the tokens, for each matrix. The older format has none


def read_imatrix(path: Path) -> dict[str, Entry]:
    """The entries of a file, in GGUF or in the older format, by their tensors' names."""
    if path.exists() and not path.is_file():
        raise InputError(f"an importance matrix must be a regular file, which {path} is not")
    try:
        file = MappedFile(path)
        entries = dict(_gguf_entries(path) if file.data[:4] == MAGIC else _older_entries(file))
    except ModelError as cause:
        raise InputError(str(cause)) from cause
    except (struct.error, ValueError, KeyError):
        entries = {}
    if not entries:
        raise InputError(f"{path} is not an importance matrix from llama-imatrix, or is cut off")
    for name, (squares, means, _) in entries.items():
        is_finite = np.isfinite(squares).all() and (means is None or np.isfinite(means).all())
        if not is_finite or squares.min() < 0:
            raise InputError(
                f"{path} is corrupt: {name} has a NaN, an infinity or a negative square"
            )
    return entries


def imatrix_factors(
    entries: dict[str, Entry], exports: Sequence[Export], layers: int, pool: Executor
) -> dict[str, list[StoredFactors]]:
    """The factors of the tensors that have entries. Another model's entries are refused."""
    found: dict[str, list[StoredFactors]] = {}
    shapes = {export.name: export.shape for export in exports}
    known = {_input_of(name) for name in shapes}
    # Older converters left latent attention's two matrices as one, whose inputs suit neither.
    known |= {name.replace(".attn_v_b.", ".attn_kv_b.") for name in known}
    # The source may lack a prediction layer that the matrix was measured with.
    optional = f"blk.{layers}." if any(".nextn." in name for name in entries) else ()
    for name in entries:
        is_needed = name.startswith("blk.") and not name.startswith(optional)
        if is_needed and _input_of(name) not in known:
            raise _misfit(f"it has {name}, which this model lacks")
    by_input = {_input_of(name): entry for name, entry in entries.items()}
    for name in shapes:
        if not (entry := entries.get(name) or by_input.get(_input_of(name))):
            continue
        squares, means, counts = entry
        count, width = math.prod(shapes[name][:-2]), shapes[name][-1]
        if len(squares) != count * width:
            raise _misfit(f"it has {len(squares):,} columns for {name}, not {count * width:,}")
        each = squares.reshape(count, width)
        if counts is not None:  # an expert's columns count as alike while its tokens are few
            each = each + each.mean(1, keepdims=True) * PRIOR_INPUTS / np.resize(counts, (count, 1))
        if means is None:
            found[name] = [partial(uncorrelated, row) for row in each]
        else:
            pairs = zip(each, means.reshape(count, width), strict=True)
            found[name] = [partial(from_means, *pair, pool) for pair in pairs]
    # llama-imatrix may skip a tensor, such as experts that no token reached, but no whole layer.
    for layer in range(layers):
        if not any(f".{layer}." in name for name in entries):
            raise _misfit(f"it has nothing for layer {layer}")
    return found


def _input_of(name: str) -> str:
    """One name for the matrices that share an input, which some converters fuse and some do not."""
    name = re.sub(r"\.(attn_[qkv]|ssm_in)\.weight", ".attn_qkv.weight", name)
    return re.sub(r"\.ffn_(gate|up)_exps\.weight", ".ffn_gate_up_exps.weight", name)


def _misfit(reason: str) -> InputError:
    return InputError(f"the importance matrix was made for another model: {reason}")


def _gguf_entries(path: Path) -> Iterator[tuple[str, Entry]]:
    tensors = read_tensors([path], read_header(path))
    for name in (key.removesuffix(".in_sum2") for key in tensors if key.endswith(".in_sum2")):
        counts: Floats = tensors[f"{name}.counts"].floats().reshape(-1, 1).clip(min=1)
        squares: Floats = tensors[f"{name}.in_sum2"].floats().reshape(len(counts), -1) / counts
        sums = tensors.get(f"{name}.in_sum")
        means = (sums.floats().reshape(squares.shape) / counts).ravel() if sums else None
        yield name, Entry(squares.ravel(), means, counts.ravel())


def _older_entries(file: MappedFile) -> Iterator[tuple[str, Entry]]:
    """After a count, each has a name, the chunks that it was summed over, and its values."""
    [count], at = struct.unpack_from("<I", file.data), 4
    for _ in range(count):
        [length] = struct.unpack_from("<I", file.data, at)
        name, _, size = struct.unpack_from(f"<{length}sII", file.data, at + 4)
        at += 12 + length
        [values] = np.frombuffer(file.data, "<f4", size, at).reshape(-1, size)  # refuses none
        yield name.decode(), Entry(values.copy())
        at += 4 * size
