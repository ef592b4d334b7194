"""The Gemmas' tokenizers from folders and through GGUF, and end tokens that are known by name."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.support.gemma import RUNS, save_gemma_pieces, save_gemma_tokenizer, tiny_gemma3
from tests.support.vocabularies import corpus, peer_encoder, write_json
from treadle.text.tokenizer.gguf import tokenizer_from_gguf
from treadle.text.tokenizer.vocabulary import TokenType

TURNS = ["<start_of_turn>", "<end_of_turn>"]
TEXTS = [*corpus(60, seed=1), " a", "a" + " " * 13 + "b\n\n\n c", "<start_of_turn>user\nHi ꙮ"]


@pytest.mark.parametrize("kind", ["gemma4", "llama"])
def test_a_folder_and_its_gguf_give_transformers_tokens(kind, tmp_path, llama_cpp):
    folder = tiny_gemma3(tmp_path / "model", vocab_size=420, eos_token_id=1).folder
    # Gemma 3 1B's tokenizer has this token, for which its embedding has no row.
    image = {"image_token": "<image_soft_token>"}
    reference = save_gemma_tokenizer(folder, TURNS, extra_special_tokens=image)
    assert len(reference) == 421
    if kind == "llama":  # as Gemma 2's was published
        stored = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        write_json(folder / "tokenizer.json", stored | {"pre_tokenizer": None})
    path = treadle.convert(folder, tmp_path / "model.gguf", "f32")
    assert treadle.checkpoints.locate(path).metadata["tokenizer.ggml.model"] == kind
    expected = [reference.encode(text) for text in TEXTS]
    assert {reference.convert_tokens_to_ids(run) for run in RUNS[-2:]} & {*expected[-2]}
    for source in (folder, path):
        tokenizer = treadle.load_tokenizer(source)
        assert [tokenizer.encode(text) for text in TEXTS] == expected
        assert [tokenizer.decode(ids[1:]) for ids in expected] == TEXTS
        assert {*map(tokenizer.id_to_token, tokenizer.eos_token_ids)} == {"<eos>", "<end_of_turn>"}
    with peer_encoder(path) as encode:
        assert [encode(text) for text in TEXTS] == expected
    with treadle.load(folder, threads=1) as model, pytest.raises(treadle.InputError, match="420"):
        model.generate("<image_soft_token>")


def test_a_tokenizer_model_makes_runs_of_spaces_as_sentencepiece_does(tmp_path):
    reference = save_gemma_pieces(tmp_path, TURNS)
    tokenizer = treadle.load_tokenizer(tmp_path / "tokenizer.model")
    assert [tokenizer.encode(text) for text in TEXTS] == reference.encode(TEXTS, add_bos=True)
    assert tokenizer.eos_token_ids == (1, reference.piece_to_id("<end_of_turn>"))


@pytest.mark.parametrize(
    ("controls", "plain", "ends"),
    [
        (
            "<eos> <turn|> <|turn>",
            "<|tool_response> <|tool_call>",
            "<eos> <turn|> <|tool_response>",
        ),
        ("<eos>", "<start_of_turn> <end_of_turn>", "<eos> <end_of_turn>"),
        ("<end_of_utterance>", "<eos>", "<end_of_utterance>"),
        ("<|end|> <|return|> <|call|>", "", "<|return|> <|call|>"),
        ("<|end|> <|user|>", "", "<|end|>"),
        ("<|user|> <|observation|> <|assistant|> [gMASK]", "", "<|user|> <|observation|>"),
    ],
)
def test_end_tokens_are_known_by_name(controls, plain, ends):
    types = {"a": TokenType.NORMAL} | dict.fromkeys(controls.split(), TokenType.CONTROL)
    types |= dict.fromkeys(plain.split(), TokenType.USER_DEFINED)
    keys = {"model": "gemma4", "merges": [], "tokens": [*types], "eot_token_id": 1}
    keys["token_type"] = np.array([*types.values()], np.int32)
    tokenizer = tokenizer_from_gguf({f"tokenizer.ggml.{k}": value for k, value in keys.items()})
    assert {*map(tokenizer.id_to_token, tokenizer.eos_token_ids)} == {*ends.split()}
    assert tokenizer.control_ids.issuperset(tokenizer.eos_token_ids)


@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
def test_gemma_4s_real_vocabulary_gives_llama_cpps_expected_tokens():
    path = Path(os.environ["LLAMA_CPP_SOURCE"], "models", "ggml-vocab-gemma-4.gguf")
    inputs = Path(f"{path}.inp").read_bytes().decode()
    texts = inputs.split("\n__ggml_vocab_test__\n")
    expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = treadle.load_tokenizer(path)
    assert [tokenizer.encode(text, False, False) for text in texts] == expected
    assert [*map(tokenizer.decode, expected)] == texts
    assert tokenizer.eos_token_ids == (1, 106, 50)
