"""The options of `load` and of generation: their names, ranges and defaults."""
