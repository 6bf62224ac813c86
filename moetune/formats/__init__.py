"""Readers and writers of tables, sweeps and model configs."""
