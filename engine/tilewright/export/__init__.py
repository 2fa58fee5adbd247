"""From compiled kernels to a standalone library."""
