"""vLLM's Triton kernel as a target."""
