"""Loop IR as PTX for NVIDIA GPUs, by way of LLVM."""
