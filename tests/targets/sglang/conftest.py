from tests.targets.engine.conftest import installed, out

__all__ = ["installed", "out"]
