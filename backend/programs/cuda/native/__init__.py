"""The shared libraries that a program loads. They are generated from CUDA's headers, and only call Python."""
