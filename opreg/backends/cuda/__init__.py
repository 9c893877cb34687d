"""CUDA C++ kernels, compiled on first use by NVRTC and launched through the driver. No toolkit is needed."""
