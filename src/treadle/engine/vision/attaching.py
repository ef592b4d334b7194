from treadle.architectures.loading import family_of  # TEMPORARY
from treadle.engine.multimodal import open_multimodal


def open_vision(files, *rest):
    return open_multimodal(files, family_of(files).vision, *rest)
