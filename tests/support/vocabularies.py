"""Small vocabularies, texts to try them on, and llama.cpp's tokenizer as a reference."""

import json
import random
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
from hypothesis import strategies as st

SHARED_VOCAB = Path(__file__).parents[3] / "shared" / "data" / "vocab"
FRAGMENTS = (
    *("the", "quick", "Hello", "World", "JSON", "iPhone", "it", "'s", "'RE", "'d", "naïve", "мир"),
    *(
        "0",
        "7",
        "12",
        "345",
        "2024",
        "٤",
        "中文",
        "日本語",
        "かな",
        "한글",
        "🙂",
        "👩‍💻",
        "€",
        "。",
    ),
    *(
        ".",
        ",",
        "!",
        "?!",
        "(",
        ")",
        "<",
        ">",
        "|",
        "/",
        "=",
        "`",
        "_",
        "-",
        '"',
        "$",
        "x\u0323\u0301",
    ),
    *(" ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0"),
)
ordinary_text = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)
any_text = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), max_size=20).map("".join)


def corpus(lines, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 30))) for _ in range(lines)]


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def write_vocabulary(path, keys):
    """A GGUF file with these keys and no tensors."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        if isinstance(value, np.ndarray | list):
            writer.add_array(key, value if isinstance(value, list) else value.tolist())
        else:
            add = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
            add[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@contextmanager
def peer_encoder(path):
    """llama.cpp's tokenizer for a GGUF file, with the signature of `Tokenizer.encode`."""
    import llama_cpp
    from llama_cpp._internals import LlamaModel

    llama_cpp._logger.set_verbose(False)
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = LlamaModel(path_model=str(path), params=params, verbose=False)

    def encode(text, add_special_tokens=True, parse_special=True):
        data, ids = text.encode(), (llama_cpp.llama_token * (4 * len(text) + 8))()
        count = llama_cpp.llama_tokenize(
            model.vocab, data, len(data), ids, len(ids), add_special_tokens, parse_special
        )
        return ids[:count]

    try:
        yield encode
    finally:
        model.close()
