from tests.engine.conftest import folder, small  # noqa: F401
