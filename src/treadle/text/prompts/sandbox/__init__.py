"""Renders a chat template, which comes with a model's files, from anyone.

Jinja's sandbox keeps it from running code. Here each loop, call and new value is also metered, so
that it can neither hang nor fill the memory.
"""

from treadle.text.prompts.sandbox.compiling import compile_template
from treadle.text.prompts.sandbox.metering import render

__all__ = ["compile_template", "render"]
