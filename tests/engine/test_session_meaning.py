"""A saved session keeps its text, or is refused."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import treadle
from tests.support.features import OPTIONS, cold, essence
from tests.support.tiny import tiny_llama
from treadle.engine.saving.records import read_header, write_record

KEPT = Path(__file__).with_name("kept")
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "a café\non a hill"},
]
BRIEF = OPTIONS | {"max_new_tokens": 8}


def with_swapped(source, target, first, second):
    """The same weights, with a tokenizer in which two tokens have traded their ids."""
    path = shutil.copytree(source, target) / "tokenizer.json"
    data = json.loads(path.read_text())
    vocabulary = data["model"]["vocab"]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    path.write_text(json.dumps(data))
    return target


def as_first_released(path):
    with path.open("rb") as file:
        header = read_header(file, b"TRDLSESS", 2)
    header.pop("spellings", None)
    with path.open("wb") as file:
        write_record(file, b"TRDLSESS", 1, header, [])


def saved(model, path, *, chats=True, feeds=False):
    session = model.session()
    if chats:
        session.chat(CHAT, **BRIEF)
    if feeds:
        session.generate("a loom", **BRIEF)
    session.save(path)
    return session


@pytest.mark.parametrize("chats", [True, False])
def test_another_tokenizer_is_refused_with_the_token_that_differs(small, tmp_path, chats):
    saved(treadle.load(small("llama")), tmp_path / "s", chats=chats, feeds=not chats)
    other = with_swapped(small("llama"), tmp_path / "other", "o", "~")
    for model in (treadle.load(other), treadle.load(small("llama"), tokenizer=other)):
        with pytest.raises(
            treadle.InputError, match=r"tokenizer: token \d+ was 'o', and is now '~'"
        ):
            model.load_session(tmp_path / "s")


def test_tokenizers_that_agree_on_its_tokens_all_open_it(tmp_path):
    tiny_llama(folder := tmp_path / "model", vocab_size=320)
    data = json.loads((folder / "tokenizer.json").read_text())
    data["model"]["vocab"] = {t: i for t, i in data["model"]["vocab"].items() if i < 300}
    (folder / "tokenizer.json").write_text(json.dumps(data))  # so the embedding has spare rows
    session = treadle.load(folder).session()
    session.feed([token for token in range(320) if token not in (17, 18)])  # all but / and 0
    session.save(tmp_path / "s")
    for model in (
        treadle.load(treadle.convert(folder, tmp_path / "m.gguf", "f16")),
        treadle.load(folder, tokenizer=AutoTokenizer.from_pretrained(folder)),
        treadle.load(with_swapped(folder, tmp_path / "other", "/", "0")),
    ):
        assert model.load_session(tmp_path / "s").token_ids == session.token_ids


def test_an_early_file_is_rebuilt_from_its_messages_or_refused(small, tmp_path):
    model, path = treadle.load(small("llama")), tmp_path / "s"
    other = with_swapped(small("llama"), tmp_path / "other", "o", "~")
    session = saved(model, path)
    as_first_released(path)
    loaded = treadle.load(other).load_session(path)
    reference = AutoTokenizer.from_pretrained(other)
    text = reference.apply_chat_template(session.messages, tokenize=False)
    assert reference.decode(loaded.token_ids) == text
    assert loaded.messages == session.messages
    wanted = cold(other).generate(loaded.token_ids, **BRIEF)
    assert essence(loaded.generate(**BRIEF)) == essence(wanted)

    saved(model, path, feeds=True)
    as_first_released(path)
    with pytest.raises(treadle.InputError, match="no longer spell 'on a hill'"):
        treadle.load(other).load_session(path)


@pytest.mark.parametrize("feeds", [False, True])
def test_an_early_file_opens_unchanged_though_its_template_left_text_out(small, tmp_path, feeds):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}\n{% endfor %}"
    model = treadle.load(small("llama"), chat_template=template)
    session = saved(model, tmp_path / "s", feeds=feeds)
    as_first_released(tmp_path / "s")
    assert model.load_session(tmp_path / "s").token_ids == session.token_ids


def test_and_though_a_reply_ended_inside_a_character_that_later_tokens_finished(small, tmp_path):
    model = treadle.load(small("llama"))
    first, second = model.tokenizer.encode("Ć")[-2:]
    session = model.session()
    assert session.chat("?", max_new_tokens=1, logit_bias={first: 100}).text == "\ufffd"
    session.feed([second])
    session.save(tmp_path / "s")
    as_first_released(tmp_path / "s")
    assert model.load_session(tmp_path / "s").token_ids == session.token_ids


def test_the_kept_session_keeps_its_text_and_image_with_another_tokenizer(tmp_path):
    texts = []
    for folder in (KEPT / "model", with_swapped(KEPT / "model", tmp_path / "other", "o", "~")):
        model = treadle.load(folder, threads=1)
        texts.append(model.tokenizer.decode(model.load_session(KEPT / "session_v1.bin").token_ids))
    assert texts[1] == texts[0] + "\n"  # which the template puts after a turn
