"""Entries of the disk cache: each takes the place of a real one, and a tiny model restores it."""

import sys
import tempfile
from pathlib import Path

import atheris

from fuzz._records import as_input, as_record, mutate

with atheris.instrument_imports(include=["treadle.engine"]):
    import treadle

MAGIC = b"TRDLCACH"


def main(work):
    from tests.support.features import BUILDERS, ids

    BUILDERS["hybrid"](work / "model")  # it has both kinds of entry
    model, prompt = treadle.load(work / "model", threads=1, cache_dir=work / "cache"), ids(40)
    stepper = model._core.engine.stepper
    model.generate(prompt[:-1], max_new_tokens=1)
    stepper.disk.flush()
    stepper.disk.save = lambda *arguments, **options: None  # no writer may race the harness
    entries = {path: path.read_bytes() for path in sorted(work.glob("cache/*/*"))}
    (seeds := work / "seeds").mkdir()
    for path, record in entries.items():
        (seeds / path.name).write_bytes(as_input(record))
    (seeds / "whole").write_bytes(as_record(MAGIC, b"{}"))

    def run(data):
        for path, record in entries.items():
            is_target = path.suffix == (".state" if b".state" in data else ".kv")
            path.write_bytes(as_record(MAGIC, data) if is_target else record)
        with model._core.engine.exclusive():
            stepper.scheduler.clear_cache()
        try:
            assert model.generate(prompt, max_new_tokens=1).cached_tokens in (0, 39)
        except treadle.TreadleError as error:  # stored keys may be any bits, NaN among them
            if "not finite" not in str(error):
                raise

    atheris.Setup([*sys.argv, str(seeds)], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
