"""For another engine's flag or option the hint names ours, as docs/coming-from.md does."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import treadle
from treadle.cli.dispatch import commands, dispatch
from treadle.options import other_engines
from treadle.options.loading import LoadOptions

ROWS = [row for table in other_engines.TABLES.values() for row in table]
LOADING = {field.name for field in fields(LoadOptions)}
GENERATING = set(treadle.GenerationOptions.__annotations__)
FLAGS = {
    name: {flag for parameter in command.params for flag in parameter.opts}
    for name, command in commands.commands.items()
}


@pytest.fixture(scope="module")
def model(tiny):
    with treadle.load(tiny.folder, threads=1) as model:
        yield model


def refusal(call, *arguments, **options):
    with pytest.raises(treadle.InputError, match="unknown option") as caught:
        call(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve --ctx-size 4096", "Did you mean --context?"),
        ("serve --max-model-len=4096", "Did you mean --context?"),
        ("run hi -ngl 99", "Did you mean --gpu-layers or --device?"),
        ("run hi -md small.gguf", "Did you mean --speculate?"),
        ("run -hf owner/repo", "Did you mean --model?"),
        ("run hi --format json", "Did you mean --json-schema?"),
        ("serve --temp 0", "`treadle run` has --temperature, but this"),
        ("serve --top-k 4", "`treadle run` has --top-k, but this"),
        ("serve --keepalive 5m", "Did you mean --keep-alive?"),
        ("serve --trust-remote-code", "'--trust-remote-code'. No code"),
        ("serve --chunk-size 5", "'--chunk-size'. See"),
        ("serve -ctkd f16", "'-ctkd'. See"),
        ("run hi --treads 2", "Did you mean --threads?"),
        ("run hi --stop -ngl -mfile --runs 0", "x>=1"),
    ],
)
def test_a_flag_gets_advice(line, advice, capsys):
    assert dispatch(line.split()) == 2
    assert advice in capsys.readouterr().err


def test_an_option_gets_advice(model):
    assert "did you mean context?" in refusal(treadle.load, "x", max_model_len=5)
    assert "generate() takes top_k" in refusal(treadle.load, "x", top_k=5)
    assert "load() takes context" in refusal(model.generate, "a", num_ctx=5)
    assert "did you mean n?" in refusal(model.generate, "a", num_return_sequences=2)
    assert "use model.stream()" in refusal(model.generate, "a", stream=True)
    assert "did you mean temperature?" in refusal(model.generate, "a", temprature=1)


def test_the_manual_has_the_same_tables():
    text, tables = (Path(__file__).parents[2] / "docs" / "coming-from.md").read_text(), {}
    for section in text.split("\n## ")[1:]:
        cells = re.findall(r"^\| (`.*`) \| (.*) \|(.*)\|$", section, re.MULTILINE)
        tables[section.splitlines()[0]] = [
            (*(" ".join(re.findall("`(.+?)`", cell)) for cell in names), note.strip())
            for *names, note in cells
        ]
    assert tables == other_engines.TABLES


def test_every_name_of_theirs_leads_to_names_that_we_have(model, capsys):
    for row in ROWS:
        ours = row.ours.split()
        assert {*ours} <= LOADING.union(GENERATING, *FLAGS.values())
        for name in row.theirs.split():
            flag, option = other_engines.as_flag(name), name.lstrip("-").replace("-", "_")
            wanted = {*map(other_engines.as_flag, ours)}
            takers = [each for each in FLAGS if wanted & FLAGS[each] and flag not in FLAGS[each]]
            assert dispatch([command := (takers or ["bench"])[0], flag]) == 2
            said = capsys.readouterr().err
            assert row.note in said
            assert all(each in said for each in wanted & FLAGS[command])
            if not re.match("-[a-z]", name):
                said = refusal(model.chat, [], **{option: 1})
                assert row.note[1:] in said
                assert not ours or ours[0] in said.partition(";")[2]
