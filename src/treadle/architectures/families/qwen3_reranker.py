"""Qwen3-Reranker: Qwen3, asked whether a document answers a query.

As published it has its whole head, and so also generates. Other copies have a classifier.
"""

from dataclasses import dataclass

from treadle.architectures import pooling
from treadle.architectures.families import qwen3, qwen3_embedding
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.pooling import PairPrompt
from treadle.architectures.tensor_rows import TensorRow
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(qwen3_embedding.Config):
    reranks: bool = setting(default=True)
    tied_head: bool = setting(
        default=lambda r: "classifier" in r.tensors or r.settings.flag("tie_word_embeddings", False)
    )

    pair_prompt = PairPrompt(  # the words that it was trained on
        before="<|im_start|>system\nJudge whether the Document meets the requirements based on the "
        'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
        "<|im_end|>\n<|im_start|>user\n",
        body="<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
        after="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        instruction="Given a web search query, retrieve relevant passages that answer the query",
        answers=("yes", "no"),
    )


def states_or_logits(g: Graph, w: Weights, c: Config) -> Value | dict[str, Value]:
    return qwen3_embedding.states(g, w, c) if "classifier" in w else qwen3.logits(g, w, c)


FAMILY = Family(
    "qwen3_reranker",
    gguf="qwen3",
    config=Config,
    tensors=(*qwen3.TENSORS, TensorRow("classifier", "score", "cls.output", quantized=False)),
    forward=states_or_logits,
    claims=lambda _: False,  # Qwen3's `variant` chooses it
    hf_prefixes=pooling.BARE_DECODER,
)
