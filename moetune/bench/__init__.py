"""Benchmarks of the native kernels beside their peers."""
