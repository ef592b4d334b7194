"""`add_bos_token` and `add_eos_token` beside a `tokenizer.json`."""

import gguf
import pytest
import tokenizers
from tokenizers import processors

from tests.support.tiny import BOS, TURN_END, save_tokenizer
from tests.support.vocabularies import SHARED_VOCAB, peer_encoder, write_json, write_vocabulary
from treadle.checkpoints.sources import locate
from treadle.text import ChatTemplate, load_tokenizer
from treadle.text.tokenizer.gguf_export import gguf_vocabulary

ON, OFF, EOS = {"add_bos_token": True}, {"add_bos_token": False}, {"add_eos_token": True}
# The class, whether tokenizer.json adds a BOS, the config, and the tokens around a text.
AS_IN_TRANSFORMERS_4 = [  # 4.46.3's AutoTokenizer gave these
    ("LlamaTokenizerFast", False, ON, "BOS text"),
    ("LlamaTokenizer", False, {}, "BOS text"),
    ("LlamaTokenizer", True, OFF, "text"),
    ("LlamaTokenizer", True, EOS, "BOS text EOS"),
    ("CodeLlamaTokenizer", False, ON, "BOS text"),
    ("GemmaTokenizer", False, {}, "BOS text"),
    ("CohereTokenizer", True, OFF | EOS, "text EOS"),
    ("GPTNeoXTokenizer", False, {}, "text"),
    ("GPTNeoXTokenizer", False, ON | EOS, "BOS text EOS"),
    ("GPTNeoXTokenizer", True, OFF, "text"),
    ("PreTrainedTokenizerFast", True, OFF, "BOS text"),
    ("PreTrainedTokenizerFast", False, {}, "text"),
    ("Qwen2Tokenizer", False, OFF, "text"),
]
AS_IN_GGUF = [  # Transformers' fast classes ignore the setting here
    ("PreTrainedTokenizerFast", False, ON, "BOS text"),
    ("GPT2Tokenizer", False, ON | EOS, "BOS text EOS"),
]
SAVED_BY_TRANSFORMERS_5 = [("LlamaTokenizer", False, {"backend": "tokenizers"}, "text")]


def save(folder, kind, has_bos, config):
    save_tokenizer(folder, 300)
    if not has_bos:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.post_processor = processors.ByteLevel()
        backend.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": kind, "bos_token": BOS, "eos_token": TURN_END}
    write_json(folder / "tokenizer_config.json", named | config)
    return folder


@pytest.mark.parametrize(
    ("kind", "has_bos", "config", "expected"),
    AS_IN_TRANSFORMERS_4 + AS_IN_GGUF + SAVED_BY_TRANSFORMERS_5,
)
def test_the_config_frames_a_text(tmp_path, kind, has_bos, config, expected):
    tokenizer = load_tokenizer(save(tmp_path, kind, has_bos, config))
    spellings = {"BOS": BOS, "text": "a", "EOS": TURN_END}
    assert tokenizer.tokenize("a") == [spellings[part] for part in expected.split()]
    assert tokenizer.tokenize("a", add_special_tokens=False) == ["a"]


@pytest.mark.parametrize(("kind", "has_bos", "config"), [case[:3] for case in AS_IN_GGUF])
def test_a_folder_agrees_with_its_gguf_from_either_converter(
    llama_cpp, tmp_path, kind, has_bos, config
):
    ours = load_tokenizer(save(tmp_path, kind, has_bos, config))
    keys = gguf_vocabulary(locate(tmp_path, weights=False), 300)
    for role, is_added in gguf.SpecialVocab(tmp_path).add_special_token.items():
        assert keys[f"tokenizer.ggml.add_{role}_token"] == is_added
    with peer_encoder(write_vocabulary(tmp_path / "v.gguf", keys)) as encode:
        assert encode("a") == ours.encode("a") != ours.encode("a", add_special_tokens=False)


def test_no_prompt_gets_a_second_bos(tmp_path):
    config = ON | {"chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    tokenizer = load_tokenizer(save(tmp_path, "LlamaTokenizerFast", False, config))
    chat, messages = ChatTemplate(tokenizer), [{"role": "user", "content": "a"}]
    expected = [tokenizer.bos_token_id, tokenizer.token_to_id("a")]
    assert chat.encode(messages) == tokenizer.encode(chat.render(messages)) == expected
    assert tokenizer.encode("a") == expected


@pytest.mark.skipif(not SHARED_VOCAB.is_dir(), reason="needs llama.cpp's vocabularies")
def test_deepseek_coder_starts_with_its_bos(tmp_path):
    published = load_tokenizer(SHARED_VOCAB / "ggml-vocab-deepseek-coder.gguf")
    published.codec.backend.save(str(tmp_path / "tokenizer.json"))  # with no post-processor
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": published.id_to_token(32013)}
    write_json(tmp_path / "tokenizer_config.json", config | ON)
    ids = load_tokenizer(tmp_path).encode("def f():")
    assert ids[0] == 32013
    assert ids == published.encode("def f():")
