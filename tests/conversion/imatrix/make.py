"""Makes this folder's files: python -m tests.conversion.imatrix.make PATH_OF_LLAMA_IMATRIX"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.families import tiny_model

FOLDER = Path(__file__).parent
TEXT = " ".join(f"{n} times {n} is {n * n}." for n in range(70))
CHUNK = 128


def mixtral(folder, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 2}
    return tiny_model(folder, "mixtral", **sizes | changes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = mixtral(Path(scratch, "model")).gguf()
        Path(scratch, "text").write_text(TEXT)
        for kind in ("gguf", "dat"):
            flags = f"-f text -c {CHUNK} -t 1 --no-ppl --output-format {kind}".split()
            output = FOLDER.absolute() / f"mixtral.{kind}"
            subprocess.run(
                [sys.argv[1], "-m", model, "-o", output, *flags], cwd=scratch, check=True
            )
