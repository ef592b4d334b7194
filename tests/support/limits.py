"""Makes writes fail for real."""

import resource
from contextlib import contextmanager


@contextmanager
def file_size_limit(size):
    """No file of this process grows beyond `size` bytes, as on a disk that fills."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
