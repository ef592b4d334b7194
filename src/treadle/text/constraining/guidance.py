from treadle.text.grammar.matcher import GrammarMatcher as Guide  # noqa: F401 TEMPORARY
