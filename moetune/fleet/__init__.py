"""Tuning for a service: pushing results to it, and working through its misses."""
