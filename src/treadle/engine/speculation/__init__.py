"""Speculative decoding: drafts of requests' next tokens, for the model to check in one step.

Proposers guess tokens, and the speculator decides which guesses are worth their rows.
"""
