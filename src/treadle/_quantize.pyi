import numpy as np
from numpy.typing import NDArray

def quantize(weights: NDArray[np.float32], type: str) -> NDArray[np.uint8]:
    """Contiguous [rows, columns] as [rows, bytes] of a GGUF type. Releases the GIL.

    Raises ValueError for an unknown type, a row that is not whole blocks, or a weight that is NaN,
    infinite or beyond float16's range.
    """

class Rounding:
    """A matrix whose scales are chosen, and whose columns can then be rounded in any order.

    native/quantize/rounding.h describes the methods. All release the GIL.
    """

    def __init__(
        self, weights: NDArray[np.float32], type: str, importance: NDArray[np.float32]
    ) -> None: ...
    def round(
        self,
        columns: NDArray[np.int32],
        feedback: NDArray[np.float32],
        weights: NDArray[np.float32],
        shifts: NDArray[np.float32],
    ) -> None: ...
    def blocks(self) -> NDArray[np.uint8]: ...
