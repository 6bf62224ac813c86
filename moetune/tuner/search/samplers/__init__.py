"""The Optuna samplers of `--sampler`, one to a file. None offers a config twice."""
