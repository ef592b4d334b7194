"""Saved sessions: opened, restored into a tiny model, continued and saved again."""

import tempfile
from pathlib import Path

from fuzz._models import models
from fuzz._records import KEPT, as_input, as_record, load, mutate, never_failing
from fuzz._running import may_refuse, run

MAGIC = b"TRDLSESS"
OURS = b"@numerics"  # in an input, stands for those of the model that opens it


def main(saved):
    [windowed] = [folder for folder in models() if folder.name == "mistral"]
    loaded = [load(each, threads=1, context=256) for each in (windowed, KEPT / "model")]

    def seeds():
        yield as_record(MAGIC, b"{}")
        for model, images in zip(loaded, ([], [KEPT / "image.png"]), strict=True):
            fed, chatted = model.session(), model.session()
            fed.feed(range(30, 100))
            chatted.chat("Hello", images=images, max_new_tokens=3)
            for session in (fed, chatted):
                session.save(saved)
                yield as_input(saved.read_bytes()).replace(model.runner.numerics.encode(), OURS)

    def check(data):
        for model in loaded:
            saved.write_bytes(as_record(MAGIC, data.replace(OURS, model.runner.numerics.encode())))
            with may_refuse(), never_failing():
                session = model.load_session(saved, cache_salt=str(hash(data)))
                session.save(saved)
                assert model.load_session(saved).token_ids == session.token_ids
                with may_refuse(), never_failing():
                    session.fork().generate([30], max_new_tokens=1)
                session.chat("And?", max_new_tokens=1)

    run("session", check, list(seeds()), mutate)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(work, "saved"))
