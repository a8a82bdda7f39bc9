"""ptxas and NVRTC."""
