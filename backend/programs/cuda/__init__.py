"""Stand-ins for the CUDA runtime and driver, over the simulated device."""
