"""The store: every run and trial, the best configs and their history."""
