import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor

from treadle.errors import InputError
from treadle.text import ChatTemplate, Detokenizer, as_tokenizer

TEXT = "Hello 🙂 the , quick</s>中文"


class Utf8:
    def encode(self, text):
        return text.encode()

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


def test_our_own_and_sources_pass_through(spm_tokenizer, spm_folder):
    assert as_tokenizer(spm_tokenizer) is spm_tokenizer
    assert as_tokenizer(spm_folder).encode(TEXT) == spm_tokenizer.encode(TEXT)


def test_a_library_tokenizer_is_copied_not_changed(spm_folder, spm_tokenizer):
    theirs = tokenizers.Tokenizer.from_file(str(spm_folder / "tokenizer.json"))
    theirs.enable_truncation(3)
    ours = as_tokenizer(theirs)
    assert ours.encode(TEXT) == spm_tokenizer.encode(TEXT)
    assert ours.bos_token_id == 1
    assert len(theirs.encode(TEXT).ids) == 3


def test_a_transformers_tokenizer_keeps_its_template(spm_folder):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(spm_folder)
    theirs.chat_template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    ours, messages = as_tokenizer(theirs), [{"role": "user", "content": "Hello"}]
    assert ChatTemplate(ours).encode(messages) == theirs.apply_chat_template(messages)["input_ids"]
    assert (ours.vocab_size, ours.eos_token_ids) == (len(theirs), (2, 700))


def test_a_transformers_tokenizer_written_in_python():
    from transformers import ByT5Tokenizer

    theirs = ByT5Tokenizer()
    ours = as_tokenizer(theirs)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert ours.decode(ours.encode(TEXT), skip_special_tokens=True) == TEXT.replace("</s>", "")
    assert (ours.vocab_size, ours.eos_token_ids) == (len(theirs), (1,))
    chat = ChatTemplate(ours, "{{ messages[0].content }}{{ eos_token }}")
    assert chat.encode([{"role": "user", "content": "</s>"}]) == [*(b + 3 for b in b"</s>"), 1]


def test_a_sentencepiece_processor(spm_file):
    theirs = SentencePieceProcessor(str(spm_file))
    ours = as_tokenizer(theirs)
    assert ours.tokenize(TEXT) == theirs.encode(TEXT, out_type=str)
    assert (ours.vocab_size, ours.bos_token_id, ours.eos_token_ids) == (700, 1, (2,))
    assert ours.token_to_id("no such token") is None


def test_an_object_with_only_encode_and_decode():
    ours = as_tokenizer(Utf8(), vocab_size=256)
    assert ours.encode(TEXT) == list(TEXT.encode())
    assert (ours.token_to_id("a"), ours.token_to_id("ab"), ours.eos_token_ids) == (97, None, ())
    stream = Detokenizer(ours)
    assert [stream.push(i) for i in [*"a€".encode(), 256]] == ["a", "", "", "€", ""]
    ids = ChatTemplate(ours, "chatml").encode([{"role": "user", "content": "Hi"}])
    assert bytes(ids) == b"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_unfit_objects_are_named():
    with pytest.raises(InputError, match="encode and decode methods, not int"):
        as_tokenizer(3)
    with pytest.raises(InputError, match="decode failed: bytes must be in range"):
        as_tokenizer(Utf8()).decode([300])
    wordy = Utf8()
    wordy.encode = str.split
    with pytest.raises(InputError, match="must give integer ids"):
        as_tokenizer(wordy).encode("a b")
