"""What the vLLM and SGLang targets share: their kernels and table files have one ancestor."""
