"""The lockstep engine: decoding, memory and the scheduler."""
