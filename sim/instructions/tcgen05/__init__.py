"""tcgen05: the instructions of tensor memory, and the products that accumulate there."""
