"""Structured output: from a response format and tools to the tokens that may come next."""
