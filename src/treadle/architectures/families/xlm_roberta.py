"""RoBERTa and XLM-RoBERTa: BERT, with positions that count from after the padding's id."""

from dataclasses import dataclass, replace

from treadle.architectures.encoder import POSITIONS_AFTER_PADDING, AfterPadding
from treadle.architectures.families import bert
from treadle.architectures.hparams import setting


@dataclass(frozen=True)
class Config(bert.Config):
    trained_context: int = setting(hf=POSITIONS_AFTER_PADDING)


TENSORS = (*bert.TENSORS, bert.POSITIONS._replace(hf_as=AfterPadding()))

FAMILY = replace(
    bert.FAMILY,
    name="xlm-roberta",
    aliases=("roberta", "camembert"),
    config=Config,
    tensors=TENSORS,
    hf_prefixes={"roberta.": ""},
)
