"""A folder whose only tokenizer is Mistral's `tekken.json`."""

import base64
import json

import pytest
from transformers.integrations.mistral.tokenizer import MistralConverter

import treadle
from tests.support.spellings import said, template_of
from tests.support.tiny import tiny_llama
from treadle.text.chat.template import ChatTemplate
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS

CONTROLS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS]
[CALL_ID]"""
WORDS = [b"he", b" t", b"in", b" the", b"er", b"the", b"\xc3\xa9", b"her", b"ere", b" there"]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": {}}}]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "A"},
    said("B"),
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "C"}]},
    said("", [("f", {"x": 1})]),
    {"role": "tool", "tool_call_id": "call00000", "content": "D"},
]


def save_tekken(folder, version="v11", **changes):
    """The last word lies beyond the vocabulary's size, and three control tokens have no name."""
    tokens, [pattern] = [bytes([i]) for i in range(256)] + WORDS, PRE_TOKENIZERS["tekken"].patterns
    sizes = {"default_vocab_size": 20 + len(tokens) - 1, "default_num_special_tokens": 20}
    contents = {
        "config": {"pattern": pattern, "version": version, **sizes},
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(t).decode()} for i, t in enumerate(tokens)
        ],
        "special_tokens": [{"rank": i, "token_str": t} for i, t in enumerate(CONTROLS.split())],
    }
    (folder / "tekken.json").write_text(json.dumps(contents | changes))
    return folder / "tekken.json"


def test_the_ids_are_those_of_transformers(tmp_path):
    path = save_tekken(tmp_path)
    ours, theirs = treadle.load_tokenizer(path), MistralConverter(str(path)).converted()
    for text in ("[INST]Is the café there?\n\n 12[/INST]", "hereinthere<SPECIAL_19>ThereHer"):
        ids = theirs.encode(text, add_special_tokens=False).ids
        assert ours.encode(text) == [1, *ids]
        assert ours.decode(ids) == text
    assert (ours.vocab_size, ours.eos_token_ids) == (theirs.get_vocab_size(), (2,))


@pytest.mark.parametrize(
    ("version", "name"),
    [
        ("v11", "Mistral-Small-3.2-24B-Instruct-2506"),
        ("v13", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
def test_a_chat_is_spelled_as_in_the_published_template(version, name, tmp_path):
    tokenizer = treadle.load_tokenizer(save_tekken(tmp_path, version))
    chat = ChatTemplate(tokenizer)
    assert chat.capabilities().tool_format.name == {"v11": "mistral-id", "v13": "mistral"}[version]
    published = ChatTemplate(tokenizer, template_of(name))
    assert chat.render(CHAT, tools=TOOLS) == published.render(CHAT, tools=TOOLS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"special_tokens": None}, "special_tokens"), ({"vocab": [{}]}, "are malformed")],
)
def test_a_bad_file_is_refused(changes, message, tmp_path):
    with pytest.raises(treadle.ModelError, match=message):
        treadle.load_tokenizer(save_tekken(tmp_path, **changes))


def test_a_model_with_it_converts(tmp_path):
    tiny_llama(folder := tmp_path / "model", vocab_size=300)
    for path in folder.glob("*token*.json"):
        path.unlink()
    original = treadle.load_tokenizer(save_tekken(folder))
    path = treadle.convert(folder, tmp_path / "model.gguf", "f32", allow_differences=True)
    converted, text = treadle.load_tokenizer(path), "[INST]Is the café there?[/INST]"
    assert converted.encode(text) == original.encode(text)
    assert converted.chat_template == original.chat_template
