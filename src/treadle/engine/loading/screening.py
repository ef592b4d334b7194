"""Refuses a model that would not load, before its weights are downloaded."""

from dataclasses import replace

from treadle.checkpoints import ModelFiles
from treadle.engine.loading.traced import TracedModel
from treadle.options.loading import LoadOptions
from treadle.text import ChatFormat, as_tokenizer, read_tokenizer


def check_runs(setup: LoadOptions, files: ModelFiles) -> None:
    """Takes the steps of a load that read no weights, so `files` may be stand-ins."""
    config = TracedModel.open(files, replace(setup, quantize=None)).checkpoint.config
    if setup.quantize is not None:
        from treadle.conversion.converter import open_floats
        from treadle.conversion.recipes import find_recipe

        find_recipe(setup.quantize)
        open_floats(files)
    if setup.tokenizer is None:
        tokenizer = read_tokenizer(files)
    else:
        tokenizer = as_tokenizer(setup.tokenizer, config.vocab_size)
    ChatFormat(tokenizer, setup.chat_template)
