"""What vLLM and SGLang expect, known without importing either."""
