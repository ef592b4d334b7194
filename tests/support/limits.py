"""Makes writes fail for real."""

import resource
import sys
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def file_size_limit(size):
    """No file of this process grows beyond `size` bytes, as on a disk that fills."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # An import would leave a cut-off .pyc, which fails every later import of that module.
        with patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
