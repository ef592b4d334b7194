"""Holds requests back until their images are encoded, which happens a slice at a time."""

from collections import OrderedDict, deque
from collections.abc import Generator
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Media
from treadle.engine.requests.request import Request
from treadle.errors import TreadleError, caused_by

_REMEMBERED_BYTES = 128 * 2**20  # of features, so that a chat encodes each image once
_MAX_AHEAD = 8  # requests that hold features while they wait for the scheduler


class ImageQueue:
    def __init__(self) -> None:
        self.waiting: deque[tuple[Request, Generator[None]]] = deque()
        self._ahead: WeakSet[Request] = WeakSet()  # weak, as it is pruned only while some wait
        self._features: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()

    def add(self, request: Request) -> None:
        self.waiting.append((request, self._encode(request)))

    def discard(self, request: Request) -> None:
        self.waiting = deque(entry for entry in self.waiting if entry[0] is not request)

    def work(self) -> Request | None:
        """Does a slice for the first that waits. Gives it once it is ready, or has its `error`."""
        self._ahead = WeakSet(each for each in self._ahead if each.media and not each.started)
        if len(self._ahead) >= _MAX_AHEAD:
            return None
        request, slices = self.waiting[0]
        try:
            next(slices)
            return None
        except StopIteration:
            self._ahead.add(request)
        except Exception as error:
            request.error = (
                error if isinstance(error, TreadleError) else caused_by("encoding an image", error)
            )
        return self.waiting.popleft()[0]

    def _encode(self, request: Request) -> Generator[None]:
        illustrated, embeddings = request.context.illustrated, {}
        assert illustrated
        for image in illustrated.images:
            if image.digest not in self._features:
                for features in image.encode():
                    if features is None:
                        yield
                    else:
                        self._features[image.digest] = features
            self._features.move_to_end(image.digest)
            embeddings[image.start] = self._features[image.digest]
            while sum(each.nbytes for each in self._features.values()) > _REMEMBERED_BYTES:
                self._features.popitem(last=False)
        request.media = Media(illustrated.positions, embeddings)
