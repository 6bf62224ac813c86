"""The kernels that can be tuned, each behind the interface in `base`."""
