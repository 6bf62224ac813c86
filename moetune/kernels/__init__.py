"""Triton kernels. They take an explicit config and know nothing of storage."""
