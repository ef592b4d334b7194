"""Writes the header that lists the weight types, from their rows in src/treadle/weights.py.

That file is read and not imported, since a build has no NumPy. The argument is the header's folder.
"""

import re
import sys
from pathlib import Path

table = (Path(__file__).parents[1] / "src/treadle/weights.py").read_text()
rows = re.findall(r'WeightType\(\s*"(\w+)",\s*(\d+),\s*(\d+)', table)
calls = " ".join(f"X({name}, {size}, {nbytes})" for name, size, nbytes in rows)
text = f"#pragma once\n#define TREADLE_WEIGHT_TYPES(X) {calls}\n"
header = Path(sys.argv[1], "weight_types.h")
if not header.exists() or header.read_text() != text:  # a new date would rebuild every kernel
    header.write_text(text)
