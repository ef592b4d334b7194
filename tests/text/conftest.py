import io

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tests.support.vocabularies import corpus, write_json
from treadle.text import load_tokenizer

LLAMA_SETTINGS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


@pytest.fixture(scope="session")
def train_sentencepiece(tmp_path_factory):
    """Trains a model with SentencePiece itself, and gives its lone `tokenizer.model`."""

    def train(**settings):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line.replace("🙂", "") for line in corpus(500)),
            model_writer=model,
            vocab_size=700,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **(LLAMA_SETTINGS | settings),
        )
        path = tmp_path_factory.mktemp("sentencepiece") / "tokenizer.model"
        path.write_bytes(model.getvalue())
        return path

    return train


@pytest.fixture(scope="session")
def spm_file(train_sentencepiece):
    return train_sentencepiece()


@pytest.fixture(scope="session")
def spm_folder(spm_file, tmp_path_factory):
    """The same vocabulary as Transformers saves it, with `tokenizer.json`."""
    from transformers import LlamaTokenizer

    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("llama")
    (source / "tokenizer.model").write_bytes(spm_file.read_bytes())
    write_json(source / "tokenizer_config.json", {"add_bos_token": True})
    reference = LlamaTokenizer.from_pretrained(source)
    reference.add_tokens([tokenizers.AddedToken("<|end|>", special=True, rstrip=True)])
    reference.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    reference.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def unsplit_bpe():
    """The JSON of a byte-level BPE whose merges cross words, so that every cut shows in the ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(corpus(1500), trainer)
    return backend.to_str()


@pytest.fixture(scope="session")
def smol_tokenizer(smol):
    return load_tokenizer(smol)


@pytest.fixture(scope="session")
def spm_tokenizer(spm_folder):
    return load_tokenizer(spm_folder)
