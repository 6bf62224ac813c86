"""A fake card on which Triton really compiles for an H100, and launches do nothing."""

from types import SimpleNamespace

from moetune.kernels.triton_api import HOPPER, OfflineDriver
from moetune.spec.devices import find_device
from tests.tuner import fake_gpu

H100 = find_device("NVIDIA H100 80GB HBM3")


class StubDriver(OfflineDriver):
    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": H100.smem_bytes},
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        unload_module=lambda _: None,
    )

    @staticmethod
    def launcher_cls(source, metadata):
        return lambda *_: None


class Card(fake_gpu.Card):
    device = H100

    def __init__(self):
        super().__init__()
        StubDriver(HOPPER).activate()
