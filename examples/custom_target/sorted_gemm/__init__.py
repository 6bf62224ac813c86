"""An expert layer around one small Triton kernel, which moetune can tune."""
