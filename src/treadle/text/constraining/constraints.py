# ruff: noqa
from treadle.text.grammar.response_format import *
from treadle.text.tools import ToolChoice, read_tool_choice
from treadle.text.chat.capabilities import _EFFORTS as EFFORTS
