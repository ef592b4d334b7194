"""Saved sessions: opened, restored into a tiny model, continued and saved again."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

from fuzz._records import as_input, as_record, mutate

with atheris.instrument_imports(include=["treadle.engine", "treadle.text"]):
    import treadle

MAGIC = b"TRDLSESS"


def main(work):
    from tests.support.features import BUILDERS, ids

    BUILDERS["windowed"](work / "windowed")
    BUILDERS["hybrid"](work / "hybrid", vision=True)
    models = [treadle.load(work / kind, threads=1, context=256) for kind in ("windowed", "hybrid")]
    (seeds := work / "seeds").mkdir()
    image = {"type": "image", "image": np.zeros((64, 64, 3), np.uint8)}
    sessions = [model.session() for model in models for _ in range(2)]
    sessions[0].feed(ids(70))
    sessions[1].chat("Hello", max_new_tokens=3)
    sessions[2].feed(ids(5))
    sessions[3].chat({"role": "user", "content": [image]}, max_new_tokens=3)
    for index, session in enumerate(sessions):
        session.save(work / "saved")
        (seeds / str(index)).write_bytes(as_input((work / "saved").read_bytes()))
    (seeds / "whole").write_bytes(as_record(MAGIC, b"{}"))

    def run(data):
        (work / "saved").write_bytes(as_record(MAGIC, data))
        for model in models:
            with suppress(treadle.InputError):
                session = model.load_session(work / "saved", cache_salt=str(hash(data)))
                session.save(work / "again")
                assert model.load_session(work / "again").token_ids == session.token_ids
                go_on(session.fork().generate, [30])
                go_on(session.chat, "And?")

    atheris.Setup([*sys.argv, str(seeds)], run, custom_mutator=mutate)
    atheris.Fuzz()


def go_on(method, prompt):
    try:
        method(prompt, max_new_tokens=1)
    except treadle.TreadleError as error:  # stored keys may be any bits, NaN among them
        if not isinstance(error, treadle.InputError) and "not finite" not in str(error):
            raise


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
