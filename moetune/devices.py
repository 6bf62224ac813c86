"""The name under which programs import `moetune.spec.devices`."""

from moetune.spec.devices import CATALOGUE, cautious_device, find_device, local_device

__all__ = ["CATALOGUE", "cautious_device", "find_device", "local_device"]
