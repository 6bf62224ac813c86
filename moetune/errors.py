"""The errors that moetune raises on purpose. Each message names the cause and, if any, the fix."""


class MoetuneError(Exception):
    """A run that failed although its input was sound. Commands exit with 1."""


class InputError(MoetuneError, ValueError):
    """Input that cannot be used. Commands exit with 2, and the service answers 4xx."""


class UnknownDeviceError(InputError):
    """A device of which neither the table nor the catalogue knows."""


class AmbiguousKeyError(InputError):
    """A partial key that fits several stored ones."""


class IllegalConfigError(InputError):
    """A config that is malformed, or that the device cannot run."""


class NoGpuError(InputError):
    """A command that needs a GPU, on a machine where torch finds none."""
