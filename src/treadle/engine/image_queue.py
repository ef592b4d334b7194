"""Holds requests back until their images are encoded, which happens a slice at a time."""

from collections import OrderedDict
from collections.abc import Generator
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from treadle.engine.request import Request
from treadle.errors import TreadleError, caused_by

_REMEMBERED_BYTES = 128 * 2**20  # of features, so that a chat encodes each image once
# Encoded requests hold their features until the scheduler starts them. Once this many do, only a
# group that has none among them is served, and nobody once that many groups have one.
_MAX_AHEAD = 8


class ImageQueue:
    """The requests that wait for the vision tower.

    Groups take turns, an image at a time, as the encoder cannot be left in the middle of one.
    """

    def __init__(self) -> None:
        self.groups: OrderedDict[int, OrderedDict[Request, Generator[bool]]] = OrderedDict()
        self._ahead: WeakSet[Request] = WeakSet()  # encoded but not started. Pruned only in `work`
        self._features: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()

    def add(self, request: Request) -> None:
        self.groups.setdefault(request.group, OrderedDict())[request] = self._encode(request)

    def discard(self, request: Request) -> None:
        waiting = self.groups.get(request.group)
        if waiting and waiting.pop(request, None) and not waiting:
            del self.groups[request.group]

    def work(self) -> Request | None:
        """Does one slice of encoding. Returns its request if that is now ready, or has failed."""
        self._ahead = WeakSet(each for each in self._ahead if each.inputs and not each.started)
        served = {each.group for each in self._ahead} if len(self._ahead) >= _MAX_AHEAD else set()
        group = next((each for each in self.groups if each not in served), None)
        if group is None or len(served) >= _MAX_AHEAD:
            return None
        request, slices = next(iter(self.groups[group].items()))
        try:
            self.groups.move_to_end(group, last=next(slices))
            return None
        except StopIteration:
            self._ahead.add(request)
        except Exception as error:
            request.error = (
                error if isinstance(error, TreadleError) else caused_by("encoding an image", error)
            )
        self.groups.move_to_end(group)
        self.discard(request)
        return request

    def _encode(self, request: Request) -> Generator[bool]:
        """Yields after each slice of work: True between images."""
        multimodal, encoded = request.prompt.multimodal, list[NDArray[np.float32]]()
        assert multimodal
        for image in multimodal.images:
            if encoded and image.digest not in self._features:
                yield True
            if image.digest not in self._features:  # another group may have encoded it meanwhile
                for features in image.encode():
                    if features is None:
                        yield False
                    else:
                        self._features[image.digest] = features
            self._features.move_to_end(image.digest)
            encoded.append(self._features[image.digest])
            while sum(each.nbytes for each in self._features.values()) > _REMEMBERED_BYTES:
                self._features.popitem(last=False)
        request.inputs = multimodal.row_inputs(encoded)
