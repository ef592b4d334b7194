"""Published models that embed or rerank. The large tests need sentence-transformers."""

import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

import treadle
from tests.support.encoders import amend_json, cosines, tiny_encoder
from tests.support.manual import ROOT, Block, Reader
from tests.support.peer_converter import peer_convert

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [
    "",
    "What does the shuttle of a loom carry?",
    "Crème brûlée à Noël, naïve façade; İstanbul'da STRAßE ﬁn",
    "织布机的梭子把纬线穿过经线。はたおり 베틀 🙂",
    "  spaces\tand\n\nlines [SEP] </s> ",
    (ROOT / "LICENSE").read_text("utf-8") * 3,  # over every model's limit
]


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.model"])


def test_minilm_from_the_hub_agrees_with_transformers():
    from transformers import AutoModel, AutoTokenizer

    with treadle.load(MINILM, threads=1) as model:
        vectors = model.embed(TEXTS, truncate=True)
    assert vectors.truncated == [5]
    folder = download(MINILM)
    reference, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text, vector in zip(TEXTS, vectors, strict=True):
        with torch.no_grad():
            ids = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
            mean = reference(**ids).last_hidden_state[0].mean(0)
        assert vector @ (mean / mean.norm()).numpy() == pytest.approx(1, abs=1e-5)


@pytest.mark.large_download
@pytest.mark.parametrize(
    "name",
    [MINILM, "sentence-transformers/all-mpnet-base-v2", MULTILINGUAL, "intfloat/e5-small-v2"],
)
def test_vectors_agree_with_sentence_transformers(name, record_property):
    library = pytest.importorskip("sentence_transformers")
    expected = library.SentenceTransformer(download(name), device="cpu").encode(TEXTS)
    for options, least in [
        ({}, 0.9999),
        ({"backend": "torch"}, 0.9999),
        ({"quantize": "q8_0"}, 0.999),
    ]:
        with treadle.load(name, threads=1, **options) as model:
            vectors = model.embed(TEXTS, truncate=True)
        record_property(str(options), cosine := cosines(vectors, expected).min())
        assert cosine >= least
        lengths = (np.linalg.norm(each, axis=1) for each in (vectors, expected))
        np.testing.assert_allclose(*lengths, rtol=0.01)


@pytest.mark.large_download
def test_scores_agree_with_sentence_transformers(record_property):
    library, name = (
        pytest.importorskip("sentence_transformers"),
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    )
    query, documents = TEXTS[1], [*TEXTS, "The shuttle carries the weft across the warp."]
    reference = library.CrossEncoder(download(name), device="cpu")
    expected = reference.predict([(query, each) for each in documents])
    for options in ({}, {"backend": "torch"}):
        with treadle.load(name, threads=1, **options) as model:
            scores = model.rerank(query, documents, truncate=True)
        record_property(str(options), error := np.abs(scores - expected).max())
        assert error < 0.02


@pytest.mark.large_download
def test_published_vocabularies_from_llama_cpps_converter(tmp_path):
    minilm, roberta = shutil.copytree(download(MINILM), tmp_path / "minilm"), tmp_path / "roberta"
    tiny_encoder(roberta, "xlm-roberta", vocab_size=250_002, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"):
        shutil.copy(f"{download(MULTILINGUAL)}/{name}", roberta)
    amend_json(roberta / "sentence_bert_config.json", max_seq_length=256)
    for folder, path in zip((minilm, roberta), peer_convert([minilm, roberta]), strict=True):
        with treadle.load(folder, threads=1) as ours, treadle.load(path, context=256) as theirs:
            for text in TEXTS:
                assert theirs.tokenizer.encode(text) == ours.tokenizer.encode(text)
            vectors = [model.embed(TEXTS, truncate=True) for model in (ours, theirs)]
        np.testing.assert_array_equal(*vectors)


@pytest.mark.large_download
def test_the_example_answers_from_a_folder(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/loom.md").write_text("# Looms\n\nOur oldest loom was built in 1874.\n")
    (tmp_path / "notes/dye.txt").write_text("Indigo dyes wool blue.\n\nMadder dyes it red.\n")
    example = ROOT / "examples" / "ask_documents.py"
    code = f"python '{example}' notes 'When was the oldest loom built?'"
    answer, sources = Reader(tmp_path).follow([Block("sh", code, None)]).split("Sources:")
    assert "1874" in answer
    assert sources.split()[0].startswith("loom.md")
