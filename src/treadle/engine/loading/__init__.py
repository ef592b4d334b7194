"""From a source to a running model. Start at `load.py`, which calls the others."""
