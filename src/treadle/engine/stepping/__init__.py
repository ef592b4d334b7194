"""The engine's thread: `loop.py` runs a `Stepper`, which takes each batch through a `Step`."""
