"""Fast Mixture-of-Experts kernels, and the autotuning service that configures them."""

__version__ = "0.1.0"
