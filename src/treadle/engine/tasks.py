"""What a model can be asked to do, and the error for asking it anything else."""

from collections.abc import Collection
from typing import Literal

from treadle.config import ModelConfig
from treadle.errors import InputError
from treadle.graph import LOGITS, Trace

Task = Literal["generate", "embed", "rerank"]

_WAYS = {
    "generate": "generate text (model.chat, treadle run, /v1/chat/completions)",
    "embed": "embed texts (model.embed, treadle embed, /v1/embeddings)",
    "rerank": "rerank documents (model.rerank, /v1/rerank)",
}


def tasks_of(config: ModelConfig, trace: Trace) -> tuple[Task, ...]:
    """A model generates if it has logits. Whether it pools, and for what, its config says."""
    tasks: tuple[Task, ...] = ("generate",) if LOGITS in trace.outputs else ()
    return (*tasks, config.pooled_task) if config.pooled_task else tasks


def wrong_task(task: Task, tasks: Collection[Task], architecture: str) -> InputError:
    able = " and ".join(_WAYS[each] for each in tasks)
    return InputError(f"this {architecture} model cannot {task}: it can {able}")
