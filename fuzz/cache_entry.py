"""Entries of the disk cache: each takes the place of a real one, and a tiny model restores it."""

import tempfile
from pathlib import Path

from fuzz._records import KEPT, as_input, as_record, load, mutate, never_failing
from fuzz._running import run

MAGIC = b"TRDLCACH"
OURS = b"@name"  # in an input, stands for the entry's name, less its suffix
PROMPT = list(range(30, 70))


def main(cache):
    model = load(KEPT / "model", threads=1, cache_dir=cache)  # it has both kinds of entry
    engine = model._thread.engine
    model.generate(PROMPT[:-1], max_new_tokens=1)
    engine.disk.flush()
    engine.disk.save = lambda *arguments, **options: None  # no writer may race the harness
    entries = {path: path.read_bytes() for path in cache.glob("*/*")}

    def seeds():
        yield as_record(MAGIC, b"{}")
        for path, record in entries.items():
            yield as_input(record).replace(path.stem.encode(), OURS)

    def check(data):
        for path, record in entries.items():
            is_target = path.suffix == (".state" if b".state" in data else ".kv")
            own = data.replace(OURS, path.stem.encode())
            path.write_bytes(as_record(MAGIC, own) if is_target else record)
        with model._thread.exclusive():
            engine.scheduler.clear_cache()
        with never_failing():
            assert model.generate(PROMPT, max_new_tokens=1).cached_tokens in (0, 39)

    run("cache_entry", check, list(seeds()), mutate)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(work))
