"""How each BPE vocabulary cuts text into words before merging, by its GGUF `pre` name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tokenizers import Regex, normalizers, pre_tokenizers

from treadle.text.detokenizer import SPACE_MARK

Cleaning = list[normalizers.Normalizer]


@dataclass(frozen=True)
class PreTokenizerRule:
    """How one vocabulary normalises text and splits it into words."""

    patterns: tuple[str, ...]  # applied in turn; each match and each gap becomes a word
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    nfc: bool = False  # the original tokenizer normalises, which GGUF files seldom record
    adds_bos: bool = False  # for files that do not say
    # What tokens are made of. "marks" is text with SentencePiece's mark for a space.
    spelling: Literal["bytes", "marks", "text"] = "bytes"
    cleaning: Callable[[], Cleaning] = list  # changes the text before it is cut
    drops_spaces: bool = False  # whitespace parts words, and has no tokens
    approximated: bool = False  # llama.cpp has simpler patterns, which cut some texts elsewhere

    def pre_tokenizer(self, marks_start: bool = False) -> pre_tokenizers.PreTokenizer:
        """Builds it. `marks_start` puts a space before a text that begins with none."""
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.drops_spaces:
            steps.append(pre_tokenizers.WhitespaceSplit())
        if marks_start:
            steps.append(pre_tokenizers.Metaspace(SPACE_MARK, "first", split=False))
        steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        if self.spelling == "bytes":
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        return pre_tokenizers.Sequence(steps)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]"
_ENDING = f"{_CONTRACTION}?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGIT_TRIPLE, _UP_TO_THREE_DIGITS = r"\p{N}", "[0-9][0-9][0-9]", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # 1234567 is 1, 234 and 567
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _llama_style(digits: str, letter: str = r"\p{L}", spaces: str = _SPACES) -> str:
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}[{letter}]+|{digits}|{symbols}|{spaces}"


def _cased_words(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _case_aware(digits: str, ending: str = "") -> str:
    return rf"{_cased_words(ending)}|{digits}|{_SYMBOLS}+[\r\n/]*|{_SPACES}"


def _marking_lines() -> Cleaning:
    """Normalizers that begin every line that is not empty with a space."""
    return [
        normalizers.Prepend(SPACE_MARK),
        normalizers.Replace(Regex(rf"\A{SPACE_MARK}(?=[{SPACE_MARK}\n])"), ""),
        normalizers.Replace(Regex(rf"\n(?=[^{SPACE_MARK}\n])"), f"\n{SPACE_MARK}"),
    ]


def _folding_case_and_spaces() -> Cleaning:
    return [normalizers.Lowercase(), normalizers.Replace(Regex(r"\s+"), " ")]


def _dropping_non_joiners() -> Cleaning:
    return [normalizers.Replace(f"{bracket}\u200c", bracket) for bracket in "[<"]


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _llama_style(_UP_TO_THREE_DIGITS)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK_V3 = rf"{_DEEPSEEK_WORDS}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
_SPARK = rf"{_DEEPSEEK_WORDS}| ?[\p{{P}}\p{{S}}]+|[\r\n]|\s+(?!\S)|\s+"
_FLINT = rf"{_cased_words(_ENDING)}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _llama_style(_DIGIT)
_TEKKEN = _case_aware(_DIGIT)
_GPT4O = _case_aware(_UP_TO_THREE_DIGITS, _ENDING)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_LINES = r"\n+"
_JAIS2_SPACES = "|".join(
    [r"\s*[\r\n]+", *(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s"]
)
_KIMI_WORDS = _cased_words(_ENDING, *(rf"[{case}&&\P{{Han}}]" for case in (_UPPER, _LOWER)))
_KIMI = rf"\p{{Han}}+|{_KIMI_WORDS}|{_UP_TO_THREE_DIGITS}|{_SYMBOLS}+[\r\n]*|{_SPACES}"
_SEED_CODER = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SYMBOLS}+|{_SPACES}"
_EXAONE_MOE = (
    rf"{_CONTRACTION}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+|{_DIGIT}|"
    rf"{_SYMBOLS}+[\r\n/]?|{_SPACES}"
)
_K2_HORIZON = (
    f"{_CONTRACTION}|{_LEAD}[\\p{{L}}\\p{{M}}\u200c\u200d]+|{_UP_TO_THREE_DIGITS}|"
    rf"{_SYMBOLS}+[\r\n]*|{_SPACES}"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+|"
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
    + _HAN_AND_KANA
)
_AFMOE_SCRIPTS = (
    "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff"
    "\u3400-\u4dbf\u4e00-\ud7af\ue000-\ufaff\uff65-\uff9f]+"
)
_CHAMELEON = (
    "<sentinel:[0-9]+>",
    "IMGIMG[A-I]{1,4}Z",
    r"[\t\n]| {4}| {2}",
    _DIGIT,
    r"[\p{P}!-/:-@\[-`{-~]",
    _GPT2,
)

# Names that share a line mean the same, and the first is the one that conversion writes.
_BY_NAMES = {
    "gpt-2 phi-2 jais gigachat mellum exaone4 a.x-4.0 trillion granite-docling modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizerRule(
        (_GPT2,)
    ),
    "olmo mpt": PreTokenizerRule((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell exaone minerva-7b mellum2": PreTokenizerRule(
        (_DIGIT, _GPT2)
    ),
    "command-r": PreTokenizerRule((_DIGIT, _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": PreTokenizerRule(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizerRule((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizerRule((_QWEN2,), nfc=True),
    "stablelm2 kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 bailingmoe bailingmoe2 "
    "llada-moe": PreTokenizerRule((_QWEN2,)),
    "qwen35": PreTokenizerRule((_llama_style(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizerRule(
        (_TEKKEN,), whole_words=True, adds_bos=True, approximated=True
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizerRule((_GPT4O,), approximated=True),
    "falcon": PreTokenizerRule((r"[\p{P}$+<=>^~|`]+", _GPT2, _DIGIT_TRIPLE)),
    "deepseek-llm": PreTokenizerRule(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizerRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizerRule(
        (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)
    ),
    "default": PreTokenizerRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _DIGIT_TRIPLE)),
    "glm4 glm5": PreTokenizerRule((_LLAMA3,), whole_words=True),
    "minicpm5": PreTokenizerRule((_UP_TO_THREE_DIGITS, _LLAMA3), whole_words=True),
    "jais-2": PreTokenizerRule((_llama_style(_UP_TO_THREE_DIGITS, spaces=_JAIS2_SPACES),)),
    "k2-horizon": PreTokenizerRule((_K2_HORIZON,)),
    "seed-coder": PreTokenizerRule((_SEED_CODER,)),
    "ufakzeka": PreTokenizerRule((_QWEN2.removeprefix(f"{_CONTRACTION}|"),)),
    "laguna": PreTokenizerRule((_LINES, _QWEN2)),
    "exaone-moe": PreTokenizerRule((_EXAONE_MOE,)),
    "bloom poro-chat gpt3-finnish": PreTokenizerRule((_BLOOM,)),
    "viking": PreTokenizerRule((_BLOOM, _DIGIT)),
    "chameleon": PreTokenizerRule(_CHAMELEON, adds_bos=True),
    "spark2_5": PreTokenizerRule((_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT)),
    "superbpe": PreTokenizerRule((r"\p{N}+", "(?=(?:[0-9]{3})+(?![0-9]))")),
    "zonos3": PreTokenizerRule((rf"{_UP_TO_THREE_DIGITS}|{_SYMBOLS}{{2,}}[\r\n/]*| +(?!\S)",)),
    "inkling2 granite-embed-multi-97m": PreTokenizerRule(
        (_GPT4O,), whole_words=True, approximated=True
    ),
    "tiny_aya cohere2moe": PreTokenizerRule(
        (r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O), approximated=True
    ),
    "tekken-num3": PreTokenizerRule(
        (_case_aware(_THOUSANDS),), whole_words=True, adds_bos=True, approximated=True
    ),
    "nemotron-3.5-embed": PreTokenizerRule(
        (_TEKKEN,),
        whole_words=True,
        adds_bos=True,
        cleaning=_dropping_non_joiners,
        approximated=True,
    ),
    "youtu": PreTokenizerRule(
        (_YOUTU_SCRIPTS, _case_aware(_DIGIT, _ENDING)), whole_words=True, approximated=True
    ),
    "flint": PreTokenizerRule((_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _FLINT), approximated=True),
    "kimi-k2": PreTokenizerRule((_KIMI,), approximated=True),
    "afmoe": PreTokenizerRule((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3), approximated=True),
    "domyn-small sarvam-moe": PreTokenizerRule((_LINES,), spelling="marks"),
    "gemma4 granite-embed-multi-311m": PreTokenizerRule((_LINES,), adds_bos=True, spelling="marks"),
    "mmbert": PreTokenizerRule(
        (_LINES, f"{SPACE_MARK}[^{SPACE_MARK}]*"), spelling="marks", cleaning=_marking_lines
    ),
    "whitespace": PreTokenizerRule((), spelling="text", drops_spaces=True),
    "soprano": PreTokenizerRule(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+"), spelling="text", cleaning=_folding_case_and_spaces
    ),
}
PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
