"""Loads a model, and serves its requests from one loop."""
