import numpy as np
from numpy.typing import NDArray

def quantize(weights: NDArray[np.float32], type: str) -> NDArray[np.uint8]:
    """Contiguous [rows, columns] as [rows, bytes] of a GGUF type. Releases the GIL.

    Raises ValueError for an unknown type, a row that is not whole blocks, or a weight that is NaN,
    infinite or beyond float16's range.
    """
