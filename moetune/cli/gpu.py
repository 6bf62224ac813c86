"""This machine's GPU, for the commands that can do without one."""

from contextlib import suppress

from moetune.devices import local_device
from moetune.errors import NoGpuError
from moetune.settings import has_gpu_driver
from moetune.spec import Device


def local_gpu() -> Device | None:
    """Importing torch takes seconds, so it is not asked where no GPU driver is loaded."""
    with suppress(NoGpuError):
        return local_device() if has_gpu_driver() else None
    return None
