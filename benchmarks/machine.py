"""Checks and times this machine: the CPU by number of threads, and a GPU beside Transformers.

python -m benchmarks.machine

It downloads nothing, as the weights are random, in Llama 3.2 1B's shape. It fails if a result is
wrong, and skips what the machine lacks.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks import scaling


def check_cpu(folder, options):
    return scaling.run(folder, options.seconds, options.tiny)


def check_gpu(folder, options):
    if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
        print(f"The GPU is skipped: install {' and '.join(missing)}.")
        return []
    import torch

    if not (options.tiny or torch.cuda.is_available()):
        print("The GPU is skipped: torch finds no CUDA GPU.")
        return []
    from benchmarks import gpu

    wrong = gpu.run(folder, "cpu" if options.tiny else options.device, options.seconds)
    return [f"{row} is too far from Transformers" for row in wrong]


def main(arguments=None):
    parts = {"cpu": check_cpu, "gpu": check_gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--seconds", type=float, default=240, help="for each part: no row starts after these"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="tiny models, all on the CPU: shows only that this runs"
    )
    options, wrong = parser.parse_args(arguments), []
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            wrong += parts[name](Path(folder), options)
        print()
    if wrong:
        raise SystemExit(f"wrong results: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
