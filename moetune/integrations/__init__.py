"""moetune inside other programs."""
