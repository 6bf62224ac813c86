"""SGLang's Triton kernel as a target."""
