"""Loads a model, and serves its requests from one loop.

A token's path: `model.py` has `input_processor.py` make a request, and hands it to `engine.py`.
Each step there asks the scheduler for a batch, has `runner.py` compute it, and adds the new tokens
to their requests' outputs (`request.py`). The other files serve features that a request may use.
"""
