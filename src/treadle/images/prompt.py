from typing import Any

from treadle.images.processor import SharedImage  # TEMPORARY

MultimodalPrompt = Any
__all__ = ["MultimodalPrompt", "SharedImage"]
