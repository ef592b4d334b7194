"""`tokenizer.model`, as a SentencePiece model or as ranks, and on to encoding and decoding.

An input's first byte chooses the `tokenizer_config.json` beside the file. The rest is the file.
"""

import base64
import io
import json
import random
import tempfile
from pathlib import Path

import atheris
from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from fuzz._models import use_tokenizer
from fuzz._running import run
from treadle.checkpoints import ModelFiles

_SCRATCH = tempfile.TemporaryDirectory()
_FOLDER = Path(_SCRATCH.name)
_ADDED = {"300": {"content": "<|im_end|>", "special": True, "rstrip": True}}
_CONFIGS = [
    {},
    {"tokenizer_class": "LlamaTokenizer", "add_eos_token": True},
    {"tokenizer_class": "LlamaTokenizer", "legacy": True, "added_tokens_decoder": _ADDED},
]
_PIECES = ["", " ", "▁", "a", "\n", "\0", "é", "<0x0A>", "<0xZZ>", "<|im_end|>", "x" * 2000]
_SCORES = [0.0, 1.0, -1e38, 1e38, float("inf"), float("-inf"), float("nan")]


def check(data):
    config = _CONFIGS[sum(data[:1]) % len(_CONFIGS)]
    (_FOLDER / "tokenizer_config.json").write_text(json.dumps(config))
    (_FOLDER / "tokenizer.model").write_bytes(data[1:])
    use_tokenizer(ModelFiles("model", _FOLDER))


def mutate(data, max_size, seed):
    """Mostly changes one field and writes the model anew, so that the lengths stay valid."""
    chance = random.Random(seed)
    try:
        model = ModelProto.FromString(data[1:])
    except DecodeError:
        model = ModelProto()
    if not model.pieces or chance.random() < 0.3:
        return atheris.Mutate(data, max_size)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    piece, index = chance.choice(model.pieces), chance.randrange(len(model.pieces))
    character_map = normalizer.precompiled_charsmap
    match chance.randrange(9):
        case 0:
            piece.piece = chance.choice([*_PIECES, model.pieces[index].piece])
        case 1:
            piece.score = chance.choice(_SCORES)
        case 2:
            piece.type = chance.randint(1, 6)
        case 3:
            del model.pieces[index : chance.choice([index + 1, None])]
        case 4:
            trainer.model_type = chance.randint(1, 3)
        case 5:
            role = chance.choice(["unk_id", "bos_id", "eos_id"])
            setattr(trainer, role, chance.choice([-1, index, len(model.pieces)]))
        case 6:
            flag = chance.choice(["add_dummy_prefix", "remove_extra_whitespaces"])
            setattr(normalizer, flag, not getattr(normalizer, flag))
        case _:
            normalizer.precompiled_charsmap = atheris.Mutate(character_map, len(character_map) + 8)
    return (chance.randbytes(1) + model.SerializeToString())[:max_size]


def _trained(**settings):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["a thé in the  theatre", "then the rain"]),
        model_writer=model,
        hard_vocab_limit=False,
        user_defined_symbols=["<think>"],
        minloglevel=2,
        **settings,
    )
    return model.getvalue()


def _seeds():
    rules = _FOLDER / "rules.tsv"  # the usual character map is 240 kB
    rules.write_text("A\t20\nE9\t65 301\n65 301\t65\n1F642\t3A 29\n")
    for algorithm in ("bpe", "unigram"):
        yield _trained(model_type=algorithm, vocab_size=30, normalization_rule_tsv=str(rules))
        plain = {"normalization_rule_name": "identity", "byte_fallback": True}
        yield _trained(model_type=algorithm, vocab_size=286, **plain)
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    yield b"".join(b"%s %d\n" % (base64.b64encode(token), i) for i, token in enumerate(tokens))


if __name__ == "__main__":
    run("tokenizer_model", check, [b"\0" + seed for seed in _seeds()], mutate)
