"""Runs a harness under libFuzzer, with its corpus and findings outside the repository."""

import importlib
import pkgutil
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["treadle"]):  # so no harness may import it before this
    from treadle import TreadleError, architectures, checkpoints, text
    from treadle.architectures import families

    for package in (architectures, checkpoints, families, text):  # much is imported on demand
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)

HOME = Path(tempfile.gettempdir()) / "treadle-fuzz"


def run(name, check, seeds, mutate):
    def mutate_any(data, max_size, number):
        """A corpus drifts towards short, broken inputs, so a third start from a valid one again."""
        start = seeds[number // 3 % len(seeds)] if number % 3 == 0 else data
        return mutate(start, max_size, number)

    corpus = HOME / name / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    warnings.simplefilter("ignore", UserWarning)  # ours
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's, of an overflow or a NaN
    limits = ["-timeout=20", "-rss_limit_mb=1024", "-print_final_stats=1"]
    limits.append(f"-max_len={2 * max(map(len, seeds))}")
    inputs = [] if any(not word.startswith("-") for word in sys.argv[1:]) else [str(corpus)]
    flags = [*limits, f"-artifact_prefix={corpus.parent}/", *sys.argv[1:], *inputs]
    atheris.Setup([sys.argv[0], *flags], check, custom_mutator=mutate_any)
    atheris.Fuzz()


@contextmanager
def may_refuse():
    """Lets Treadle's own error pass, if it is one short line that can be printed."""
    try:
        yield
    except TreadleError as error:
        message = str(error)
        assert message.isprintable(), ascii(message[:200])
        assert len(message) < 1500, message[:200]
        cause = error
        while cause := cause.__cause__:  # Rust has printed a panic's text by now
            assert type(cause).__name__ != "PanicException", message
