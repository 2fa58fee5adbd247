"""The GPU of this computer, through CUDA or OpenCL."""
