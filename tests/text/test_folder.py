import json
import shutil
import subprocess
import sys

import pytest
import tokenizers

from tests.support.vocabularies import write_json
from treadle.errors import InputError, ModelError
from treadle.text import load_tokenizer


@pytest.fixture
def folder(spm_folder, tmp_path):
    shutil.copy(spm_folder / "tokenizer.json", tmp_path)
    return tmp_path


def test_a_file_brings_the_settings_beside_it(smol, smol_tokenizer):
    tokenizer = load_tokenizer(str(smol / "tokenizer.json"))
    config = json.loads((smol / "tokenizer_config.json").read_text())
    assert tokenizer.chat_template == smol_tokenizer.chat_template == config["chat_template"]


def test_a_saved_truncation_never_cuts_a_prompt(folder, spm_tokenizer):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=500)
    backend.save(str(folder / "tokenizer.json"))
    assert load_tokenizer(folder).encode("the " * 50) == spm_tokenizer.encode("the " * 50)


def test_template_files_win_over_the_config(folder):
    assert load_tokenizer(folder).chat_template is None
    write_json(folder / "chat_template.json", {"chat_template": "processor's"})
    assert load_tokenizer(folder).chat_template == "processor's"
    (folder / "tokenizer_config.json").write_text('{"chat_template": "config"}', "utf-16")
    assert load_tokenizer(folder).chat_template == "config"
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfthe\r\nfile")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert load_tokenizer(folder).chat_templates == {"default": "the\nfile", "tool_use": "tools"}


def test_special_tokens_come_from_any_of_the_files(folder):
    write_json(folder / "config.json", {"model_type": "unheard-of", "eos_token_id": 2})
    assert load_tokenizer(folder).eos_token_ids == (2, 700)
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<think>"}})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.eos_token_ids == (701, 700, 2)
    assert tokenizer.decode([701], skip_special_tokens=True) == ""


def test_added_tokens_keep_their_ids_across_a_gap(spm_file, tmp_path):
    shutil.copy(spm_file, tmp_path)
    write_json(tmp_path / "added_tokens.json", {"<|im_end|>": 704, "<tool>": 700})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("<tool><|im_end|>") == [1, 700, 704]
    assert tokenizer.decode([700, 702]) == "<tool>"
    assert (tokenizer.vocab_size, tokenizer.eos_token_ids) == (705, (2, 704))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer.json", '{"model": ', "is not a valid tokenizer"),
        ("tokenizer.json", '{"model": {"type": "BPE", "vocab": {}, "merges": []}}', "empty"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("tokenizer_config.json", '{"chat_template": 3}', "chat_template must be"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}', "malformed"),
        ("added_tokens.json", '{"<far>": 4000000000}', "id 4000000000 to a vocabulary of 702"),
        ("added_tokens.json", '{"<a>": 60000, "<b>": 120000}', "id 120000 to a vocabulary of 702"),
        ("added_tokens.json", '{"<a>": [702]}', "malformed"),
        ("added_tokens.json", '{"<a>": 1e999}', "malformed"),
        ("tokenizer_config.json", '{"eos_token": "\\ud800"}', "not valid Unicode"),
    ],
)
def test_broken_files_are_named(name, text, message, folder):
    (folder / name).write_text(text)
    with pytest.raises(ModelError, match=message):
        load_tokenizer(folder)


BPE = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}
FRAMED = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
NO_BOS = {"type": "TemplateProcessing", "single": FRAMED, "pair": FRAMED, "special_tokens": {}}


@pytest.mark.parametrize(
    "parts",
    [
        {"model": BPE | {"merges": [["ab", "ab"]]}},
        {"model": BPE | {"vocab": {"b": 0}, "merges": [], "unk_token": "<unk>"}},
        {"model": BPE, "post_processor": NO_BOS},
    ],
)
def test_a_panic_or_failure_of_the_library_while_loading_is_a_model_error(parts, tmp_path):
    write_json(tmp_path / "tokenizer.json", parts)
    with pytest.raises(ModelError, match=r"tokenizer\.json is not a valid tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        '{"model": {"type": "Unigram", "unk_id": 0, "vocab": PIECES}}',
        '{"model": {"unk_id": 0, "voc\\u0061b": PIECES}}',
        '{"model": {"vocab": PIECES}, "model": {"unk_id": 0, "vocab": [["?", 0], ["a", -1]]}}',
    ],
    ids=["plain", "escaped", "replaced"],
)
def test_a_unigram_piece_that_would_overflow_the_librarys_stack_is_refused(text, tmp_path):
    def load(length):
        pieces = json.dumps([['"?"', 0], ["a", -1], ["a" * length, -1]])
        (tmp_path / "tokenizer.json").write_text(text.replace("PIECES", pieces))
        return load_tokenizer(tmp_path)

    assert load(4096).encode("aa") == [1, 1]
    with pytest.raises(ModelError, match="300,000 characters; the limit is 4,096"):
        load(300_000)


def test_a_damaged_character_map_is_refused_before_the_library_panics(tmp_path, capfd):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="}
    write_json(tmp_path / "tokenizer.json", {"model": BPE, "normalizer": normalizer})
    with pytest.raises(ModelError, match="not a valid tokenizer: its character map"):
        load_tokenizer(tmp_path)
    assert capfd.readouterr().err == ""


def test_a_panic_while_decoding_is_an_ordinary_error(tmp_path):
    strip = {"type": "Strip", "content": "a", "start": 1, "stop": 1}
    write_json(tmp_path / "tokenizer.json", {"model": BPE, "decoder": strip})
    with pytest.raises(InputError, match="cannot decode"):
        load_tokenizer(tmp_path).decode([0])


def test_a_word_beyond_a_gap_in_the_ids_is_not_taken_for_a_control_token(tmp_path):
    vocab = {"a": 0, "b": 1, "<s>": 2, "ab": 4}
    write_json(tmp_path / "tokenizer.json", {"model": BPE | {"vocab": vocab}})
    write_json(tmp_path / "tokenizer_config.json", {"bos_token": "<s>"})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("aab", parse_special=False) == [0, 4]
    assert tokenizer.codec.encode_parts(["ab", 2, "ab"]) == [4, 2, 4]


def test_missing_sources(tmp_path):
    for source in (tmp_path, tmp_path / "tokenizer.json"):
        with pytest.raises(ModelError, match=r"tokenizer\.json"):
            load_tokenizer(source)
    with pytest.raises(InputError):
        load_tokenizer(None)


def test_tokenizing_imports_nothing_heavy(spm_file):
    heavy = {"jinja2", "gguf", "huggingface_hub", "sentencepiece", "torch", "transformers"}
    script = (
        "import sys; from treadle.text import ChatTemplate, load_tokenizer; "
        f"ChatTemplate(load_tokenizer({str(spm_file)!r}), 'chatml'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert heavy.isdisjoint(modules)
