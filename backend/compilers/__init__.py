"""ptxas, NVRTC and Triton."""
