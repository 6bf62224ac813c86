from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from tests.integrations.sglang.loading import plugins_loaded
from tests.integrations.sglang.sources import importable


@pytest.fixture(scope="module")
def _sources():
    with importable() as server:
        yield server


@pytest.fixture
def server(_sources):
    """SGLang from its sources, as a server with these settings."""
    _sources.reset()
    return _sources


@pytest.fixture
def start_sglang(tmp_path, monkeypatch):
    """Loads SGLang's plug-ins in a mode. Gives a spy on the launches of SGLang's own GEMM."""
    with ExitStack() as stack:

        def start(mode):
            fused_moe = stack.enter_context(plugins_loaded(mode, tmp_path))
            spy = Mock(wraps=fused_moe.invoke_fused_moe_kernel)
            monkeypatch.setattr(fused_moe, "invoke_fused_moe_kernel", spy)
            return spy

        yield start
