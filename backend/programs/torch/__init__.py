"""Makes torch believe in the simulated card. Its tensors stay CPU tensors, whose storage carries a mark."""
