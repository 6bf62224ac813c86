"""moetune's own kernels as a target: their configs, limits, defaults and search space."""
