"""The outside: the CUDA driver, NVIDIA's compilers and Triton."""
