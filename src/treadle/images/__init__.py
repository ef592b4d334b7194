"""Decoding and patching pictures. Pillow is imported when the first one is opened."""

from treadle.images.processor import ImagePatches, ImageProcessor

__all__ = ["ImagePatches", "ImageProcessor"]
