"""Ministral 3 and Mistral Small 3 with their vision tower. The latter's queries do not grow."""

from dataclasses import replace

from treadle.architectures.families import ministral3
from treadle.architectures.hparams import Fixed
from treadle.architectures.towers.pixtral import PixtralTower


class Config(ministral3.Config):
    fixed = Fixed(hf={"model_type": ("ministral3", "mistral", "mistral3")})  # `text_config`'s


FAMILY = replace(
    ministral3.FAMILY,
    name="mistral3",
    config=Config,
    vision=PixtralTower,
    hf_prefixes={"model.language_model.": "model.", "language_model.": ""},
)
