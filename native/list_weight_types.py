"""Writes the headers that list the weight types and their codebooks. The argument is their folder.

The types are the rows in src/treadle/weights.py, which is read and not imported, since the package
is not built yet. The codebooks are those of the gguf package.
"""

import re
import sys
from pathlib import Path

import numpy as np
from gguf import quants


def weight_types() -> str:
    table = (Path(__file__).parents[1] / "src/treadle/weights.py").read_text()
    rows = re.findall(r'WeightType\(\s*"(\w+)",\s*(\d+),\s*(\d+)', table)
    calls = " ".join(f"X({name}, {size}, {nbytes})" for name, size, nbytes in rows)
    return f"#define TREADLE_WEIGHT_TYPES(X) {calls}"


def codebook(name: str) -> str:
    """An entry is a word. Its byte b numbers the level of weight b, and above it that of 4 + b.

    Where entries have four weights, the high nibbles hold the entry 256 places on, if there is one.
    """
    book = getattr(quants, name)
    book.init_grid()
    numbers = np.searchsorted(book.grid_map, book.grid.reshape(book.grid_shape))
    if numbers.shape[1] == 4:
        numbers = np.hstack(numbers.reshape(-1, 256, 4))
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28])[: numbers.shape[1]]
    entries = (numbers << shifts).sum(axis=1)
    return (
        f"struct {name} {{\n"
        f"  static constexpr int kLevels[8] = {{{', '.join(map(str, book.grid_map))}}};\n"
        f"  static constexpr uint32_t kEntries[] = {{{', '.join(map(hex, entries))}}};\n"
        "};\n"
    )


def codebooks() -> str:
    names = "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"
    structs = "".join(map(codebook, names))
    return f"#include <cstdint>\nnamespace treadle::codebooks {{\n{structs}}}"


for file, body in ("weight_types.h", weight_types()), ("codebook_tables.h", codebooks()):
    header, text = Path(sys.argv[1], file), f"#pragma once\n{body}\n"
    if not header.exists() or header.read_text() != text:  # a new date would rebuild every kernel
        header.write_text(text)
