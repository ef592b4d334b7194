"""How each family of models sets its reasoning apart from its answer."""

import re
from dataclasses import dataclass

_MARKER = re.compile(r"<[^<>]+>|\[[^][]+]")


@dataclass(frozen=True)
class ThinkingTags:
    """The text around a model's reasoning."""

    open: str
    close: str
    gap: str = ""  # between the closing tag and the answer, at most
    own_gap: str | None = None  # what one template writes there, if that is known
    answer_tags: tuple[str, str] | None = None  # around an answer that follows reasoning
    recurs: bool = False  # the tags may also come later in a reply, or with thinking switched off
    has_channels: bool = False  # the reply is a series of Harmony's messages, and this is one kind
    switch: str = "enable_thinking"  # the template's argument
    efforts: tuple[str, ...] = ()  # those that the model knows, if its template takes any word

    @property
    def exact_gap(self) -> str:
        """What a grammar puts between the closing tag and the answer."""
        return self.gap if self.own_gap is None else self.own_gap

    @property
    def markers(self) -> list[str]:
        """The parts of the tags that a vocabulary may have as control tokens."""
        return _MARKER.findall(
            "".join([self.open, self.close, self.gap, *(self.answer_tags or ())])
        )


THINK = ThinkingTags("<think>", "</think>", "\n\n")
BRACKETED_THINK = ThinkingTags("[THINK]", "[/THINK]")
THINK_AND_RESPONSE = ThinkingTags(
    "<think>", "</think>", "\n\n", "", answer_tags=("<response>", "</response>"), switch="thinking"
)
THOUGHT_CHANNEL = ThinkingTags("<|channel>thought", "<channel|>", recurs=True)
ANALYSIS_CHANNEL = ThinkingTags(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|start|>assistant",
    has_channels=True,
    efforts=("low", "medium", "high"),
)
THINKING_TAGS = THINK, BRACKETED_THINK, THINK_AND_RESPONSE, THOUGHT_CHANNEL, ANALYSIS_CHANNEL


def thinking_tags_of(template: str) -> ThinkingTags | None:
    """The thinking tags that a chat template mentions, if any."""
    if ANALYSIS_CHANNEL.open in template:  # its closing tag alone is also Phi-3's end of a turn
        return ANALYSIS_CHANNEL
    if THINK.open in template and "<response></response>" in template:
        return THINK_AND_RESPONSE
    others = THINK, BRACKETED_THINK, THOUGHT_CHANNEL
    return next((tags for tags in others if tags.open in template or tags.close in template), None)
