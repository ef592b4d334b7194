"""Decoding and scaling pictures. Pillow is imported when the first one is opened."""
