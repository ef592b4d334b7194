"""What the launchers share: options, and arithmetic for the sizes of tiles and grids."""

OPTIONS = {"enable_fp_fusion": True}  # multiply-adds, which Triton will stop making by default
# Enough programs for two on each multiprocessor of an H100, which has 132.
FULL_GRID = 256
SMALLEST_DOT = 16  # the shortest side of a product on the tensor cores


def tiles(size: int, tile: int) -> int:
    """How many tiles cover a size."""
    return -(-size // tile)


def padded(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The power of two that holds `size`, within bounds. Every side of a tile must be one."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)
