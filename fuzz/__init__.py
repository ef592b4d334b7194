"""Fuzzers for the parsers that Treadle has of its own. See README.md here."""
