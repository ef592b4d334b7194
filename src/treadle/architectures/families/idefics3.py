"""SmolVLM and Idefics3: Llama beside a tower that cuts pictures into tiles."""

from dataclasses import replace

from treadle.architectures.families import llama
from treadle.architectures.hparams import Fixed
from treadle.architectures.towers.idefics3 import Idefics3Tower


class Config(llama.Config):
    fixed = Fixed(hf={"model_type": ("llama", "idefics3", "smolvlm")})  # `text_config`'s, if any


FAMILY = replace(
    llama.FAMILY,
    name="idefics3",
    aliases=("smolvlm",),
    config=Config,
    vision=Idefics3Tower,
    hf_prefixes={"model.text_model.": "model."},
    meta=None,
)
