"""Treadle: a fast, exact and readable LLM inference engine."""
