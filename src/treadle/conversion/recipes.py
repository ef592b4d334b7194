"""Which type each tensor gets. A recipe gives the file size that its name has in llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.config import ModelConfig
from treadle.errors import InputError
from treadle.weights import WEIGHT_TYPES, WeightType

# Chooses a type from a layer's index and the model's sizes.
LayerRule = Callable[[int, ModelConfig], str]


@dataclass(frozen=True)
class Recipe:
    """A mix of weight types, such as q4_k_m."""

    name: str
    file_type: int  # GGUF's `general.file_type`
    base: str
    # The matrices that suffer most from rounding, where they get more than the base.
    head: str | None = None
    value: str | LayerRule | None = None
    attention_output: str | LayerRule | None = None
    down: str | LayerRule | None = None

    def type_of(self, name: str, shape: tuple[int, ...], config: ModelConfig) -> WeightType:
        """The type for the tensor with this row name."""
        if len(shape) == 1:
            return WEIGHT_TYPES["F32"]
        wanted = self._wanted(name, config)
        for candidate in (wanted, WEIGHT_TYPES[wanted].fallback or wanted):
            if shape[-1] % WEIGHT_TYPES[candidate].block_size == 0:
                return WEIGHT_TYPES[candidate]
        return WEIGHT_TYPES["F16"]

    def _wanted(self, name: str, config: ModelConfig) -> str:
        if name == "head" or (name == "embedding" and config.tied_head):
            return self.head or self.base
        rules = {"value": self.value, "attention_output": self.attention_output, "down": self.down}
        rules["qkv"] = self.value
        match name.split("."):
            case ["layers", layer, *_, role] if rule := rules.get(role):
                return rule if isinstance(rule, str) else rule(int(layer), config)
        return self.base


def _spread(more: str, rest: str) -> LayerRule:
    """`more` for the outer eighths of the layers, and for every third layer between them."""

    def rule(layer: int, config: ModelConfig) -> str:
        middle = range(config.num_layers // 8, 7 * config.num_layers // 8)
        return rest if layer in middle and layer not in middle[2::3] else more

    return rule


def _first(layers: int, more: str, rest: str) -> LayerRule:
    return lambda layer, _: more if layer < layers else rest


def _first_share(divisor: int, more: str, rest: str) -> LayerRule:
    return lambda layer, config: more if layer < config.num_layers // divisor else rest


def _when_shared(more: str, rest: str) -> LayerRule:
    """`more` when four or more query heads share a KV head, which makes the matrix small."""
    return lambda _, config: more if config.num_heads >= 4 * config.num_kv_heads else rest


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("f32", 0, "F32"),
        Recipe("f16", 1, "F16"),
        Recipe("bf16", 32, "BF16"),
        Recipe("q8_0", 7, "Q8_0"),
        Recipe("q6_k", 18, "Q6_K"),
        Recipe(
            "q5_k_m",
            17,
            "Q5_K",
            head="Q6_K",
            value=_spread("Q6_K", "Q5_K"),
            down=_spread("Q6_K", "Q5_K"),
        ),
        Recipe("q5_k_s", 16, "Q5_K", head="Q6_K"),
        Recipe(
            "q4_k_m",
            15,
            "Q4_K",
            head="Q6_K",
            value=_spread("Q6_K", "Q4_K"),
            down=_spread("Q6_K", "Q4_K"),
        ),
        Recipe(
            "q4_k_s",
            14,
            "Q4_K",
            head="Q6_K",
            value=_first(4, "Q5_K", "Q4_K"),
            down=_first_share(8, "Q5_K", "Q4_K"),
        ),
        Recipe("q4_0", 2, "Q4_0", head="Q6_K"),
        Recipe(
            "q3_k_l", 13, "Q3_K", head="Q6_K", value="Q5_K", attention_output="Q5_K", down="Q5_K"
        ),
        Recipe(
            "q3_k_m",
            12,
            "Q3_K",
            head="Q6_K",
            value=_first(2, "Q5_K", "Q4_K"),
            attention_output="Q4_K",
            down=_first_share(16, "Q5_K", "Q4_K"),
        ),
        Recipe(
            "q2_k",
            10,
            "Q2_K",
            head="Q6_K",
            value=_when_shared("Q4_K", "Q3_K"),
            attention_output="Q3_K",
            down="Q3_K",
        ),
    )
}


def find_recipe(name: str) -> Recipe:
    """The recipe of this name, in any case of letters."""
    recipe = RECIPES.get(name.lower()) if isinstance(name, str) else None
    if recipe is None:
        raise InputError(f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}")
    return recipe
