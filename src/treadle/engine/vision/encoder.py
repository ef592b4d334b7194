from treadle.engine.vision_encoder import *  # noqa: F403 TEMPORARY
