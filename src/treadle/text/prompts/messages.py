# ruff: noqa
from treadle.text.chat.messages import *
from treadle.text.checks import *
from treadle.text.tools import checked_tools
