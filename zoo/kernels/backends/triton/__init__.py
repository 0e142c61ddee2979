"""The fused back end for CUDA, in Triton."""
