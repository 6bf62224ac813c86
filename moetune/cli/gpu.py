"""This machine's GPU, for the commands that can do without one."""

from contextlib import suppress

from moetune.errors import NoGpuError
from moetune.spec import Device
from moetune.spec.devices import local_device
from moetune.spec.settings import has_gpu_driver


def local_gpu() -> Device | None:
    """Importing torch takes seconds, so it is not asked where no GPU driver is loaded."""
    with suppress(NoGpuError):
        return local_device() if has_gpu_driver() else None
    return None
