"""Triton kernels: portable to NVIDIA and AMD GPUs, and to the CPU in Triton's interpreter."""
