"""The compiled tier: hot regions of a kernel run as machine code, with the results that the numpy engine gives."""
