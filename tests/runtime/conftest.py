import pytest


@pytest.fixture(autouse=True)
def _unconfigured():
    from moetune.runtime import active

    active.replace(None)
    yield
    active.replace(None)


@pytest.fixture
def launched(monkeypatch):
    """The configs with which the layer's kernels were really launched."""
    from moetune.kernels import layer

    configs, launch = [], layer.fused_experts

    def record(*args, **options):
        configs.append(args[5])
        return launch(*args, **options)

    monkeypatch.setattr(layer, "fused_experts", record)
    return configs
