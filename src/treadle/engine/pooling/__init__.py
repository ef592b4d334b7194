"""Embedding and reranking: texts become tokens, and a job feeds those to the engine."""
