"""Runs `treadle batch` in this process, and counts the prompts that reach the model."""

import json

import treadle
from treadle.cli.dispatch import dispatch


class Jobs:
    """Its files are in the current folder."""

    def __init__(self, model, folder, monkeypatch, capsys):
        self.model, self._capsys = model, capsys
        self.prompts, self.out, self.err = [], "", ""  # of the last run
        generate_batch = treadle.Model.generate_batch

        def counting(model, prompts, *others, **options):
            self.prompts += prompts
            return generate_batch(model, prompts, *others, **options)

        monkeypatch.setattr(treadle.Model, "generate_batch", counting)
        monkeypatch.chdir(folder)

    def __call__(self, *arguments, status=0):
        self.prompts = []
        self._capsys.readouterr()
        ended = dispatch(["batch", "-m", *map(str, [self.model, "--threads", 1, *arguments])])
        self.out, self.err = self._capsys.readouterr()
        assert ended == status, self.err

    @property
    def texts(self):
        """What the user's messages said."""
        return [prompt[-1]["content"] for prompt in self.prompts]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
