"""Loads a model, and serves its requests from one loop.

Start at `model.py`, which is what callers see. `loading/` makes one, `requests/` turns its calls
into work, and `stepping/` does that work.
"""
