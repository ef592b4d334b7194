"""Tokenizers: what they offer, and the files and objects that they are read from."""
