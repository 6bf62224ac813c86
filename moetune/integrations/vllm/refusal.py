"""How the parts of the plug-in say that a layer is not for our kernels."""

from moetune.errors import MoetuneError


class UnsupportedLayerError(MoetuneError):
    """A layer that has to stay with the engine. The message is a clause that says why."""
